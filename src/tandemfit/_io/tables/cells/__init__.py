"""The one reading of text as numbers, dates and periods, for files and for frames.

    numbers, dates, periods   what one cell can mean
    judge                     what a column holds
    inference                 the rule for a column: its decimal mark, its order of day and month
    rules                     cells to values, by that rule

Nothing here uses polars, whose threads do not survive a fork. Callers pass each distinct cell once.
"""
