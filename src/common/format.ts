const threeDigitFormat = new Intl.NumberFormat('en-US', { maximumSignificantDigits: 3 });

export const formatCount = (count: number) => count.toLocaleString('en-US');
export const formatNumber = (value: number) => threeDigitFormat.format(value);
export const formatMs = (ms: number) => (ms < 999.5 ? `${formatNumber(ms)} ms` : `${formatNumber(ms / 1000)} s`);
export const formatRatio = (ratio: number) => `${formatNumber(ratio)}x`;
export const formatPercent = (fraction: number) => `${(fraction * 100).toFixed(1)}%`;

export function pluralize(count: number, singular: string, plural = `${singular}s`): string {
  return `${formatCount(count)} ${count === 1 ? singular : plural}`;
}

/** Replaces control characters and line breaks in untrusted `text` with spaces, and truncates it. */
export function sanitizeForTerminal(text: string): string {
  return text.replace(/[\p{Cc}\s]+/gu, ' ').slice(0, 300);
}

export function formatBytes(bytes: number): string {
  const power = bytes >= 2 ** 30 ? 3 : bytes >= 2 ** 20 ? 2 : 1;
  return `${(bytes / 1024 ** power).toFixed(1)} ${'KMG'[power - 1]}iB`;
}
