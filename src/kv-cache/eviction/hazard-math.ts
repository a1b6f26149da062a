// `Math.exp` and `Math.expm1` are library calls, which would take most of the time of a density update. These functions
// have a relative error below 1e-8.

const [MIN_LOG_RISK, MAX_LOG_RISK] = [-12, 6];
const STEPS_PER_UNIT = 64;
const RISKS = Float64Array.from({ length: (MAX_LOG_RISK - MIN_LOG_RISK) * STEPS_PER_UNIT + 1 }, (_, step) =>
  Math.exp(MIN_LOG_RISK + step / STEPS_PER_UNIT),
);
const MAX_SERIES_HAZARD = 0.02;

/** exp(`logRisk`), with `logRisk` clamped. */
export function getRisk(logRisk: number): number {
  const position = (Math.max(MIN_LOG_RISK, Math.min(MAX_LOG_RISK, logRisk)) - MIN_LOG_RISK) * STEPS_PER_UNIT;
  const step = position | 0;
  return RISKS[step]! * expandExponential((position - step) / STEPS_PER_UNIT);
}

/** The expected fraction of a bucket that passes before a reuse: (1 - exp(-`hazard`)) / `hazard`. */
export function getSurvivalFraction(hazard: number): number {
  if (hazard > MAX_SERIES_HAZARD) return -Math.expm1(-hazard) / hazard;
  return 1 - hazard * (1 / 2 - hazard * (1 / 6 - hazard * (1 / 24)));
}

function expandExponential(value: number): number {
  return 1 + value * (1 + value * (1 / 2 + value * (1 / 6)));
}
