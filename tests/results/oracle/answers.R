# Writes answers.json: sandwich's covariances and car's tests on the formula tests' table, with a
# column of times added. Run in this folder: Rscript answers.R
suppressMessages({library(jsonlite); library(sandwich); library(car)})
d <- read.csv("../../formula/oracle/data.csv", check.names = FALSE, encoding = "UTF-8")
d$year <- 1990 + (seq_len(nrow(d)) * 5) %% 12
d$day <- (seq_len(nrow(d)) * 7) %% 73
R <- rbind(c(0, 1, 5, 0, 0), c(0, 0, 0, 1, -1), c(1, 0.5, 0, 0, 0))
value <- c(0, 1, 17)

case <- function(formula, weights = NULL) {
  d$weight <- if (is.null(weights)) 1 else d[[weights]]
  rows <- d[complete.cases(d[all.vars(as.formula(formula))]), ]
  m <- lm(as.formula(formula), rows, weights = weight)
  covariances <- list(
    "classical" = vcov(m),
    "HC3" = vcovHC(m),
    "Newey-West" = NeweyWest(m, lag = 4, prewhite = FALSE),
    "Newey-West by day" = NeweyWest(m, lag = 7, prewhite = FALSE, order.by = rows$day),
    "Driscoll-Kraay" = vcovPL(m, cluster = rows$firm, order.by = rows$year, lag = 2, adjust = FALSE),
    "two ways" = vcovCL(m, rows[c("firm", "year")], "HC1"),
    "two ways, HC0" = vcovCL(m, rows[c("year", "age")], "HC0"),
    "two ways, no cell shared" = vcovCL(m, rows[c("firm", "day")], "HC1"))
  list(formula = formula, weights = weights, errors = lapply(covariances, function(V)
    list(cov = unname(V), F = linearHypothesis(m, R, value, vcov. = V, test = "F")$F[2])),
    p = linearHypothesis(m, R, value)$"Pr(>F)"[2], estimate = drop(R %*% coef(m)))
}

write_json(list(
  versions = list(R = R.version.string, sandwich = format(packageVersion("sandwich"))),
  R = R, value = value,
  cases = list(case("y ~ x + z + g"), case("y ~ holes + z + g", "w"))
), "answers.json", auto_unbox = TRUE, digits = NA, na = "null", null = "null")
