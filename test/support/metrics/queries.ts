import { readFileSync } from 'node:fs';

const readDeployFile = (path) => readFileSync(new URL(`../../../deploy/${path}`, import.meta.url), 'utf8');

export function readDashboardQueries() {
  const { panels, templating } = JSON.parse(readDeployFile('grafana/reprise.json'));
  const variables = templating.list.flatMap(({ query }) => {
    const [, series, label] = /^label_values\((.*), (\w+)\)$/.exec(query) ?? [];
    return series ? `count by (${label}) (${series})` : [];
  });
  return [...panels.flatMap(({ targets }) => targets.map(({ expr }) => expr)), ...variables];
}

export const readAlertRules = () => readDeployFile('prometheus/alerts.yml');
