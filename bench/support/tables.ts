/** Rounds to `digits` decimal places. The result is a number, which `console.table` prints without quotes. */
export const roundTo = (value: number, digits: number) => Number(value.toFixed(digits));

export function printMarkdownRow(cells: readonly (string | number)[]): void {
  console.log(`| ${cells.join(' | ')} |`);
}
