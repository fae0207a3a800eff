# Writes panel.json: a synthetic panel, and what fixest, and lm with all the dummies, make of it.
# Run in this folder: Rscript panel.R
suppressMessages({library(jsonlite); library(sandwich); library(fixest)})
set.seed(14)
d <- expand.grid(year = 2001:2008, firm = 1:24)
d <- d[runif(nrow(d)) < 0.8, ]
n <- nrow(d)
d$industry <- letters[(d$firm - 1) %% 6 + 1]  # firms are nested in it
d$region <- sample(c("north", "south", "east", "west"), n, replace = TRUE)
d$team <- (d$firm > 12) * 10 + sample(1:4, n, replace = TRUE)  # two sets with firm
d$lone <- ifelse(seq_len(n) <= 3, 100 + seq_len(n), d$firm)  # three singletons
d$size <- round(rnorm(24), 2)[d$firm]
d$x <- round(rnorm(n) + d$size, 3)
d$z <- round(runif(n, 1, 9) + (d$year - 2000) / 4, 2)
d$holes <- ifelse(runif(n) < 0.1, NA, round(rnorm(n), 3))
d$w <- round(runif(n, 0.5, 3), 2)
d$y <- round(2 * d$x - 0.4 * d$z + rnorm(24)[d$firm] + rnorm(8)[d$year - 2000] + rnorm(n) * d$z / 5, 3)

errors <- function(v, names) I(unname(sqrt(diag(v))[names]))
case <- function(terms, factors, weights = NULL, clusters = list()) {
  d$.w <- if (is.null(weights)) 1 else d[[weights]]
  formula <- paste("y ~", terms, "|", paste(factors, collapse = " + "))
  m <- feols(as.formula(formula), d, weights = ~.w, fixef.rm = "none", fixef.tol = 1e-11, notes = FALSE)
  dummies <- paste0("factor(paste(", gsub("^", ", ", factors, fixed = TRUE), "))", collapse = " + ")
  full <- lm(as.formula(paste("y ~", dummies, "+", terms)), d, weights = .w)
  names <- tail(names(coef(full)), length(coef(m)))
  s <- summary(full)
  clustered <- function(by) {
    own <- summary(m, cluster = d[by], vcov_fix = FALSE)
    list(by = I(by), stderr = I(as.numeric(se(own))), pvalues = I(as.numeric(pvalue(own))))
  }
  list(formula = formula, weights = weights, names = I(names), table = unname(coef(s)[names, , drop = FALSE]),
       df_resid = full$df.residual, sigma = s$sigma, r2 = s$r.squared, adj_r2 = s$adj.r.squared,
       within_r2 = unname(r2(m, "wr2")), loglik = as.numeric(logLik(full)), aic = AIC(full), bic = BIC(full),
       residuals = unname(resid(full)), leverage = unname(hatvalues(full)),
       cooks = unname(cooks.distance(full)),
       robust = sapply(paste0("HC", if ("lone" %in% factors) 0:1 else 0:3), simplify = FALSE,
                       function(k) errors(suppressWarnings(vcovHC(full, k)), names)),
       clustered = lapply(clusters, clustered))
}

two <- feols(y ~ x + z | firm + year, d, fixef.tol = 1e-11)
full <- lm(y ~ factor(firm) + factor(year) + x + z, d)
write_json(list(
  versions = paste(R.version.string, "fixest", packageVersion("fixest"), "sandwich", packageVersion("sandwich")),
  data = d,
  cases = list(
    case("x + z", "firm", NULL, list("firm", "industry", "year", c("firm", "year"))),
    case("x + z", c("firm", "year"), NULL, list("firm", "industry", "year", "region", c("firm", "year"))),
    case("x + holes", c("year", "firm"), "w", list("firm", "region")),
    case("x * region + log(z)", c("firm", "year"), NULL, list("firm")),
    case("x + z", c("firm", "team"), "w", list("firm")),
    case("x + z", c("firm", "year", "region"), NULL, list("firm", "team")),
    case("x + z", c("firm", "industry^year"), NULL, list("industry")),
    case("x + z", c("lone", "year"), NULL, list("lone"))),
  effects = lapply(fixef(two, fixef.tol = 1e-11), function(v) I(as.numeric(v))),
  driscoll_kraay = errors(vcovPL(full, cluster = d$firm, order.by = d$year, lag = 2, adjust = FALSE), c("x", "z")),
  anova = unname(as.matrix(anova(lm(y ~ factor(firm) + x, d), full)))
), "panel.json", auto_unbox = TRUE, digits = NA, na = "null", null = "null", dataframe = "columns")
