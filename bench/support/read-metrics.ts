/** Scrapes `/metrics`. Keys are series in Prometheus text format, such as `reprise_kv_pages{state="free"}`. */
export async function readMetrics(url: string, apiKey: string): Promise<Record<string, number>> {
  const response = await fetch(`${url}/metrics`, { headers: { authorization: `Bearer ${apiKey}` } });
  const samples = (await response.text()).matchAll(/^(\w\S*) (\S+)$/gm);
  return Object.fromEntries(samples.map(([, series, value]) => [series, Number(value)]));
}
