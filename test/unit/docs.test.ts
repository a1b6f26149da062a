import { existsSync, globSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from 'vitest';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { AGENT_PAGES, readAgentPage } from '../support/agent-pages.ts';

const PAGES = globSync('{*,docs/**/*}.md', { cwd: resolvePackagePath('') });
const readPage = (page) => readFileSync(resolvePackagePath(page), 'utf8');

/** The anchors that GitHub generates. */
function listAnchors(page) {
  const headings = readPage(page).match(/(?<=^#+ ).*/gm);
  return headings.map((heading) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );
}

test('every relative link in the manual resolves to a file and a heading', () => {
  const links = PAGES.flatMap((page) =>
    [...readPage(page).matchAll(/\]\((?!http)([^)#]*)(?:#([^)]+))?\)/g)].map(([, path, anchor]) => ({
      page,
      target: path ? join(dirname(page), path) : page,
      anchor,
    })),
  );
  const isBroken = ({ target, anchor }) =>
    !existsSync(resolvePackagePath(target)) || (anchor && !listAnchors(target).includes(anchor));
  expect(links.length).toBeGreaterThan(100);
  expect(links.filter(isBroken)).toEqual([]);
});

test('every source path in the manual exists', () => {
  const pattern = /(?<=[` ])(?:src|test|bench|scripts|native|examples|deploy)\/[\w./-]*\w(?=[` \n])/g;
  const paths = PAGES.filter((page) => page !== 'CHANGELOG.md').flatMap((page) => readPage(page).match(pattern) ?? []);
  expect(paths.length).toBeGreaterThan(20);
  expect(paths.filter((path) => !existsSync(resolvePackagePath(path)))).toEqual([]);
});

test.each(AGENT_PAGES)('the %s page has a valid serve command, and gives the agent its context length', (name) => {
  const { serverOptions, configFile } = readAgentPage(name);
  const { maxModelLength } = serverOptions.runner;
  const config = configFile.path.endsWith('.json') ? JSON.parse(configFile.text) : undefined;
  // Gemini CLI takes a fraction of a fixed context length.
  const compressionFraction = config?.model.compressionThreshold;
  if (compressionFraction) expect((compressionFraction * 2 ** 20) / maxModelLength).toBeCloseTo(0.7, 1);
  else expect(configFile.text).toMatch(new RegExp(`context\\w*\\W+${maxModelLength}\\b`, 'i'));
});
