import { sanitizeForTerminal } from '../../common/format.ts';

/** The first `textColumnCount` columns are left-aligned, and the rest are right-aligned. */
export function alignColumns(lines: readonly (readonly string[])[], textColumnCount: number): string {
  const cells = lines.map((line) => line.map(sanitizeForTerminal));
  const widths = cells[0]!.map((_, column) => cells.reduce((width, line) => Math.max(width, line[column]!.length), 0));
  const padCell = (text: string, column: number) =>
    text[column < textColumnCount ? 'padEnd' : 'padStart'](widths[column]!);
  return cells.map((line) => line.map(padCell).join('  ').trimEnd()).join('\n');
}
