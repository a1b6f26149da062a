import { describe, expect, it, vi } from 'vitest';
import {
  listClippedFigures,
  MARKUP,
  openDashboard,
  PHONE_VIEWPORT,
  sendChat,
  triggerPoll,
  waitForText,
} from '../../support/browser/dashboard-page.ts';
import { createTestClient, MINUTE_MS, startTestServer } from '../../support/test-server.ts';
import { createNamedCache, FAKE_MODEL, setBreakpoint, startTieredServer } from '../../support/tiers/tiered-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const SYSTEM_PROMPT =
  'Answer briefly, cite the handbook, and never promise a refund that the handbook does not allow. '.repeat(4);

const sendPrompts = (server, prompt) => server.postJson('/v1/completions', { prompt, max_tokens: 1 });
const readColumn = (page, id, column) => page.locator(`#${id} tbody tr > :nth-child(${column})`).allTextContents();

async function sendDivergingChats(server, text) {
  for (const time of ['09:15:02', '09:15:47'])
    await sendChat(server, `Time: 2030-01-02T${time}Z ${text} ${SYSTEM_PROMPT}`, 'Hi');
}

async function signIn(page, key) {
  await page.getByLabel('API key').fill(key);
  await Promise.all([page.waitForEvent('load'), page.keyboard.press('Enter')]);
}

it('shows empty states, traffic, tiers and an outage', async () => {
  const tiers = { hostCacheBytes: 2 ** 20, diskCacheBytes: 2 ** 24, dataDirectory: createTempDirectory() };
  const runner = { ...FAKE_MODEL.runner, pageCount: 64, maxModelLength: 1024 };
  const server = await startTieredServer(writeTinyCheckpoint('llama'), { ...FAKE_MODEL, runner, ...tiers });
  const page = await openDashboard(server);
  await waitForText(page, '#dashboard', /Nothing is cached yet.*No tokens have been lost.*No requests yet/s);
  expect(await page.innerText('body')).not.toMatch(/NaN|undefined|Infinity|null/);

  const responses = [await sendChat(server, SYSTEM_PROMPT, 'One?'), await sendChat(server, SYSTEM_PROMPT, 'Two?')];
  const sumUsage = (getCount) => responses.reduce((sum, { usage }) => sum + getCount(usage), 0);
  const hitRate =
    sumUsage((usage) => usage.prompt_tokens_details.cached_tokens) / sumUsage((usage) => usage.prompt_tokens);
  await waitForText(page, '#stat-cards', `${(100 * hitRate).toFixed(1)}%\nin 2 requests`);
  await waitForText(page, '#requests', /hit.*first seen/s);
  await waitForText(page, '#tree', /× 1\n.*Answer briefly/);
  const { cached_tokens } = (await (await server.request('GET', '/cache')).json()).tenants[0];
  await waitForText(
    page,
    '#storage',
    `The tree has ${cached_tokens} distinct tokens. The pool counts whole pages of 16`,
  );
  await waitForText(page, '#tree-caption', `${cached_tokens} distinct tokens`);

  // The second prompt evicts the first, which the third request then loads from a tier.
  for (const letter of 'ab') {
    await sendPrompts(server, letter.repeat(900));
    await server.engine.flushTiers();
  }
  await sendPrompts(server, 'a'.repeat(900));
  await waitForText(
    page,
    '.tier-host',
    /^Host memory\n[1-9][\d.]+ [KM]iB of 1.0 MiB\n[1-9]\d+ tokens loaded in 1 hit$/,
  );
  await waitForText(page, '.tier-disk', /^Disk\n[1-9][\d.]+ [KM]iB of 16.0 MiB\n0 tokens loaded in 0 hits$/);
  const stats = server.engine.getStats();
  const faults = { failures: 3, corruptEntries: 1, pendingDeleteCount: 2, declinedLoads: 4 };
  const remoteTier = { ...stats.tiers[0], name: 'remote', usedBytes: undefined, capacityBytes: undefined, ...faults };
  vi.spyOn(server.engine, 'getStats').mockReturnValue({ ...stats, tiers: [remoteTier] });
  await triggerPoll(page);
  await waitForText(page, '.tier-remote', /4 loads skipped.*3 failed calls\n1 corrupt entry\n2 pending deletions/s);

  await server.close();
  await waitForText(page, '#outage', /^No response from the server. Retrying. The panels show the state at \d/);
  expect(await page.innerText('#status')).toBe('Offline');
  await page.route('**/cache/overview', (route) => route.fulfill({ body: '<p>A proxy</p>' }));
  await waitForText(page, '#outage', /^The server's response was incomplete or not JSON/);
});

it('shows every request after a restart that happened while it was paused', async () => {
  const server = await startTestServer();
  for (const prompt of 'ab') await sendPrompts(server, prompt);
  const page = await openDashboard(server);
  await waitForText(page, '#stat-cards', 'in 2 requests');
  await page.click('#pause');
  await waitForText(page, '#status', 'Paused');
  await server.close();
  const restartedServer = await startTestServer({ port: Number(new URL(server.url).port) });
  for (const prompt of 'cde') await sendPrompts(restartedServer, prompt);
  await page.click('#pause');
  await waitForText(page, '#status', 'Live');
  expect(await page.innerText('#stat-cards')).toContain('in 5 requests');
  expect(await page.locator('#requests summary').count()).toBe(3);
});

it('removes deleted and expired text from every panel, even if paused, zoomed or expanded', async () => {
  let nowMs = Date.now();
  const server = await startTestServer({ now: () => nowMs, maxRetentionMs: 10 * MINUTE_MS });
  await sendDivergingChats(server, 'Secret');
  await server.postJson('/cache/pin', { prompt: 'Secret pin' });
  const page = await openDashboard(server);
  await page.locator('.node', { hasText: '47Z' }).click();
  await page.click('#requests summary:has(ins)');
  for (const selector of ['#tree', '#prefixes', '#leases', '.detail']) await waitForText(page, selector, 'Secret');
  await page.click('#pause');
  await server.request('DELETE', '/cache');
  await triggerPoll(page);
  await waitForText(page, '#dashboard', /Nothing is cached yet.*No requests yet/s);
  expect(await page.content()).not.toContain('Secret');
  await waitForText(page, '#status', 'Paused');

  // The excerpt of the second request quotes the first, which expires earlier.
  await sendChat(server, `Time: 2030-01-02T09:15:02Z ${SYSTEM_PROMPT}`, 'Hi');
  nowMs += 6 * MINUTE_MS;
  await sendChat(server, `Time: 2030-01-02T09:15:47Z ${SYSTEM_PROMPT}`, 'Hi');
  await page.click('#pause');
  await page.click('#requests summary:has(ins)');
  nowMs += 6 * MINUTE_MS;
  await triggerPoll(page);
  await waitForText(page, '#requests', 'The text is withheld');
  expect(await page.locator('#requests summary').count()).toBe(1);
  nowMs += 6 * MINUTE_MS;
  await triggerPoll(page);
  await waitForText(page, '#requests', 'No requests yet');
});

it('keeps the tree legible with 130 unrelated prompts, and sorts prefixes and leases by keyboard', async () => {
  const nowMs = Date.now();
  const server = await startTestServer({ now: () => nowMs, limits: { pageCount: 2048 } });
  const prompts = Array.from({ length: 130 }, (_, index) => [index + 120, ...Array(40 + (index % 20)).fill(97)]);
  for (const batch of [prompts.slice(0, 65), prompts.slice(65)]) await sendPrompts(server, batch);
  for (const _attempt of [1, 2]) await sendPrompts(server, 'Short but reused, and so in the chart');
  await server.postJson('/cache/pin', { prompt: 'Pinned' });
  await createNamedCache(server, '7200s');
  await setBreakpoint(server);
  const page = await openDashboard(server);
  await waitForText(page, '#tree', /Short but reused.*Pinned\n1\d\d more branches, [\d,]+ tokens$/s);
  const heights = await page.locator('.node').evaluateAll((nodes) => nodes.map((node) => node.offsetHeight));
  expect(Math.min(...heights)).toBeGreaterThan(16);
  expect(await page.locator('.node.leased', { hasText: 'Pinned' }).count()).toBe(1);
  await page.click('.remainder');
  await page.waitForSelector('#tree-zoom-out');
  expect(await page.innerText('#tree')).not.toContain('Pinned');

  const tokenCounts = (await readColumn(page, 'prefixes', 2)).map(Number);
  expect(tokenCounts).toEqual(tokenCounts.toSorted((first, second) => second - first));
  expect(await page.innerText('#prefixes-count')).toMatch(/^100 of 13\d$/);
  const leaseTable = page.getByRole('table', { name: 'Leases' });
  await page.getByRole('button', { name: 'Reuses' }).focus();
  for (const key of ['Tab', 'Tab', 'Tab', 'Enter']) await page.keyboard.press(key);
  expect(await leaseTable.locator('[aria-sort=ascending]').innerText()).toBe('Expires in');
  expect(await readColumn(page, 'leases', 3)).toEqual(['1 h 0 min', '2 h 0 min', 'never']);
  // A poll keeps the focus.
  await Promise.all([page.waitForResponse('**/cache/causes'), triggerPoll(page)]);
  await page.keyboard.press('Space');
  expect(await leaseTable.getByRole('rowheader').allInnerTexts()).toEqual(
    [/^Pinned\npin/, /harbour.*\nnamed cache/, /pilot.*\nbreakpoint/].map((pattern) => expect.stringMatching(pattern)),
  );
});

describe('with traffic', async () => {
  const server = await startTestServer({ scripted: true, servedModelName: MARKUP });
  server.setScriptedOutput(MARKUP);
  await sendDivergingChats(server, MARKUP);
  await server.postJson('/cache/pin', { prompt: MARKUP });

  it('highlights a divergence, ranks its cause, and pauses the list while a row is expanded', async () => {
    const page = await openDashboard(server);
    await waitForText(page, '#causes', /^timestamp\n\d+ tokens in 1 request/);
    await page.check('#miss-filter');
    await page.click('#requests summary');
    await waitForText(page, '.detail del', /^02$/);
    await waitForText(page, '.detail ins', /^47$/);
    await waitForText(page, '.detail', /tokens lost from message 0, offset \d+/);
    await sendChat(server, 'Something else', 'Hi');
    await waitForText(page, '#pending-requests', '1 newer');
    expect(await page.locator('details[open]').count()).toBe(1);
  });

  it('renders markup as text, and zooms into the tree and out again', async () => {
    const page = await openDashboard(server);
    await page.click('#requests summary:has(ins)');
    await waitForText(page, '#model', MARKUP);
    for (const selector of ['#tree', '#prefixes', '#leases', '.detail .suffix'])
      await waitForText(page, selector, '<img src=x');
    expect(await page.locator('img[src=x], body script').count()).toBe(0);

    const leaf = page.locator('.node', { hasText: '47Z' });
    await leaf.click();
    await leaf.hover();
    await waitForText(page, '#tree-caption', /^Tokens \d+ to \d+, reused 0 times/);
    expect(await page.innerText('#tree')).not.toContain('02Z');
    await page.click('#tree-zoom-out');
    await waitForText(page, '#tree', '02Z');
  });

  it('shows the mean of the middle two as the median of an even count, and says when it has a sample', async () => {
    const editResponse = (body) => {
      const [request] = body.requests;
      if (!request) return;
      body.latest = 5000;
      body.requests = Array.from({ length: 1000 }, (_, index) => ({
        ...request,
        sequence: 5000 - index,
        atMs: Date.now(),
        tokens: { ...request.tokens, reused: index % 2 ? request.tokens.prompt : 0 },
        time: { ...request.time, tokenizeMs: 0, queueMs: 0, prefillMs: [100, 10, 300, 30][index % 4] },
      }));
    };
    const page = await openDashboard(server, { editedPath: 'cache/requests', editResponse });
    await waitForText(page, '#stat-cards', /in 1,000 sampled requests.*\n20 ms\ncold 200 ms/s);
  });

  it('clips no figure in a narrow viewport, and follows prefers-color-scheme', async () => {
    const scaleTokenCounts = (value) => {
      for (const [key, field] of Object.entries(value ?? {})) {
        if (typeof field === 'object') scaleTokenCounts(field);
        else if (/tokens$|^(prompt|reused|tokenCount|reuseCount)$/i.test(key)) value[key] *= 2345;
      }
    };
    const edits = { editedPath: 'cache/{requests,causes,tree,overview}', editResponse: scaleTokenCounts };
    const page = await openDashboard(server, { viewport: PHONE_VIEWPORT, colorScheme: 'light', ...edits });
    await page.click('#requests summary:has(ins)');
    await waitForText(page, '#requests', /\d,\d{3} \/ 1,\d{3},\d{3}/);
    for (const width of [1180, 768, 360, 320]) {
      await page.setViewportSize({ width, height: 640 });
      await expect.poll(() => listClippedFigures(page)).toEqual([]);
      await expect.poll(() => page.evaluate(() => document.documentElement.scrollWidth)).toBe(width);
    }
    const getBackgroundRed = () =>
      page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)));
    expect(await getBackgroundRed()).toBeGreaterThan(200);
    await page.emulateMedia({ colorScheme: 'dark' });
    expect(await getBackgroundRed()).toBeLessThan(50);
  });
});

it('requires an API key, and shows a tenant only its own data and the operator no prompt text', async () => {
  const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: `${tenant}-key` }));
  const server = await startTestServer({ apiKeys, adminKey: 'admin-key' });
  for (const { tenant, key } of apiKeys)
    await sendChat(createTestClient(server.url, key), `Secret of ${tenant}. ${SYSTEM_PROMPT}`, 'Hi');
  const page = await openDashboard(server);
  await signIn(page, 'wrong');
  await waitForText(page, '#api-key-error', 'not valid');
  expect(await page.isVisible('#dashboard')).toBe(false);

  await signIn(page, ' ann-key ');
  await waitForText(page, '#dashboard', /in 1 request.*Secret of ann.*Your part of the pool/s);
  expect(await page.content()).not.toMatch(/bob|ann-key/);

  await page.click('#sign-out');
  await signIn(page, 'admin-key');
  await waitForText(page, '#dashboard', /ann.*bob.*KV pool/s);
  expect(await page.content()).not.toContain('Secret of');
  expect(await page.isVisible('#playground')).toBe(false);
  expect(await page.innerText('#status')).toBe('Live');
});

it('shows the checkpoints of a hybrid model, and the tokens that lacked one', async () => {
  const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 4 } };
  const server = await startTestServer({ limits: { cacheGroups, pageCount: 512, maxModelLength: 2048 } });
  for (const ending of ['x', 'y']) await sendChat(server, 'Be brief.', SYSTEM_PROMPT.repeat(2) + ending.repeat(400));
  const page = await openDashboard(server);
  await waitForText(page, '#storage', /512 pages.*Checkpoints\s+\d+ in \d+ pages, 0 evicted.*recurrent state/s);
  await waitForText(page, '#causes', /missing checkpoint/);
  expect(await page.locator('#tree .checkpoint').count()).toBe(server.engine.getStats().checkpointCount);
});
