# R's figures and times for the studies that studies.py lists. Arguments: their file, the folder of
# their tables, the number of repeats, and the file to write.
suppressMessages({library(lmerTest); library(emmeans); library(nlme); library(jsonlite)})
options(warn = -1); emm_options(lmer.df = "satterthwaite", lmerTest.limit = Inf, msg.interaction = FALSE)
ns <- splines::ns; bs <- splines::bs
given <- commandArgs(TRUE)

finish <- function(study) {
  model <- suppressMessages(eval(str2lang(study$r), globalenv()))
  linear <- inherits(model, "lmerMod")
  table <- if (linear || inherits(model, c("gls", "lme"))) suppressMessages(anova(model))
  grid <- suppressMessages(emmeans(model, unlist(study$factor), by = unlist(study$by),
                                   at = lapply(study$at, unlist), data = d))
  list(model = model, table = if (linear) table, means = summary(grid, type = "response"),
       pairs = summary(pairs(grid, adjust = "tukey"), infer = TRUE))
}

# Where lmerTest does not apply: with contrasts that sum to zero, Wald's tests are type III.
wald_terms <- function(study) {
  before <- options(contrasts = c("contr.sum", "contr.poly")); on.exit(options(before))
  model <- suppressMessages(eval(str2lang(study$r), globalenv()))
  b <- if (inherits(model, c("gls", "clmm"))) coef(model) else fixef(model); v <- vcov(model)
  if (inherits(model, "glmmTMB")) { b <- b$cond; v <- v$cond }
  x <- model.matrix(lme4::nobars(eval(str2lang(study$r)[[2]])), d)
  unname(sapply(split(colnames(x), attr(x, "assign"))[-1], function(own)
    sum(b[own] * solve(as.matrix(v)[own, own], b[own])) / length(own)))
}

results <- lapply(read_json(given[1]), function(study) {
  d <<- read.csv(file.path(given[2], paste0(study$table, ".csv")), stringsAsFactors = TRUE)
  d <<- na.omit(d[intersect(names(d), all.vars(str2lang(study$r)))])
  found <- finish(study)
  times <- replicate(as.integer(given[3]), system.time(finish(study))[["elapsed"]])
  means <- found$means; pairs <- found$pairs; at <- match("SE", names(means))
  terms <- if (!is.null(found$table)) list(F = I(found$table$`F value`), df = I(found$table$DenDF))
  if (is.null(terms)) terms <- list(F = I(wald_terms(study)))
  list(seconds = min(times), log_likelihood = as.numeric(logLik(found$model)), terms = terms,
       means = list(estimate = means[[at - 1]], std_error = means$SE, df = means$df,
                    upper = means[[at + 3]]),
       pairs = lapply(list(estimate = pairs$estimate, std_error = pairs$SE, df = pairs$df,
                           p_value = pairs$p.value, upper = pairs[[match("SE", names(pairs)) + 3]]), I))
})
write_json(results, given[4], digits = I(6), auto_unbox = TRUE, na = "null")
