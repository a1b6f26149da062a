const FEATURE_PATTERN = /^[\w.:/-]{1,64}$/;
const MAX_FEATURES_PER_TENANT = 32;
const OVERFLOW_LABEL = 'other';

/** Maps `x-feature` header values to metric labels, with bounded cardinality per tenant. */
export class FeatureLabels {
  private readonly labelsByTenant = new Map<string, Set<string>>();

  getLabel(tenant: string, feature = ''): string {
    if (feature === '') return '';
    const labels = this.labelsByTenant.getOrInsertComputed(tenant, () => new Set());
    if (FEATURE_PATTERN.test(feature) && labels.size < MAX_FEATURES_PER_TENANT) labels.add(feature);
    return labels.has(feature) ? feature : OVERFLOW_LABEL;
  }
}
