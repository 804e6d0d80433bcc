"""Learning from similar linear representations (Tian, Gu and Feng), on per-task statistics.

    tasks        the regressions as orthogonal pseudo-rows, and their fit inside a basis
    sine         step 1 for a fixed basis
    descent      its compiled inner loop
    basis        step 1 over the basis, and the spectral start
    correction   step 2
    paper        the two steps exactly as published
    departures   each task's noise, and how far it strays from the subspace
    spectrum     the rank, the outlier tasks and a first basis
    intercepts   what the paper leaves out: a level for each task
    rule         what is kept: coefficients for any task from its statistics
    gaussian     a normal model close to the fit, for intervals
    fitting      from statistics to a rule

Losses are sums over rows, n_t times the paper's, so a penalty λ/√n_t appears as λ√n_t.
"""
