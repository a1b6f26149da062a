import { readFileSync } from 'node:fs';
import { resolvePackagePath } from '../../src/common/package-path.ts';

/**
 * Returns the fenced code blocks of `docs/<page>.md` as `{ language, code, precedingText }`. `precedingText` is the
 * prose since the previous block.
 */
export function readCodeBlocks(page) {
  const markdown = readFileSync(resolvePackagePath(`docs/${page}.md`), 'utf8');
  return [...markdown.matchAll(/(.*?)^```(\w*)\n(.*?)^```$/gmsy)].map(([, precedingText, language, code]) => ({
    language,
    code,
    precedingText,
  }));
}

/** Returns the commands of a page's `sh` blocks, with continuation lines joined and without comments. */
export function readShellCommands(page) {
  return readCodeBlocks(page)
    .filter(({ language }) => language === 'sh')
    .flatMap(({ code }) => code.replace(/\s*\\\n\s*/g, ' ').split('\n'))
    .map((line) => line.replace(/(^|\s+)#.*/, ''))
    .filter(Boolean);
}
