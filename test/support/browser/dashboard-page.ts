import { afterAll, afterEach, expect, vi } from 'vitest';
import { buildChatRequest } from '../test-server.ts';
import { launchChromium } from './chromium.ts';

export const MARKUP = '<img src=x onerror=alert(1)></span><script>alert(2)</script>&amp;';
export const PHONE_VIEWPORT = { width: 360, height: 640 };

const browser = await launchChromium();
const pageErrors = [];
afterAll(() => browser.close());
afterEach(async () => {
  for (const context of browser.contexts()) {
    for (const page of context.pages()) await page.unrouteAll({ behavior: 'ignoreErrors' });
    await context.close();
  }
  expect(pageErrors.splice(0)).toEqual([]);
});

/**
 * Any script error, dialog, CSP violation or cross-origin request fails the test. `editResponse` modifies the JSON body
 * of each response to the glob `editedPath`.
 */
export async function openDashboard({ url }, { editedPath, editResponse, ...options } = {}) {
  const page = await browser.newPage({ viewport: { width: 1400, height: 1000 }, ...options });
  page.on('pageerror', ({ message }) => pageErrors.push(message));
  page.on('dialog', (dialog) => pageErrors.push(dialog.message()));
  page.on('console', (message) => /^Failed to load resource/.test(message.text()) || pageErrors.push(message.text()));
  page.on('request', (request) => request.url().startsWith(`${url}/`) || pageErrors.push(request.url()));
  if (editedPath) {
    await page.route(`**/${editedPath}*`, async (route) => {
      const json = await (await route.fetch()).json();
      editResponse(json);
      await route.fulfill({ json });
    });
  }
  await page.goto(url);
  return page;
}

export const waitForText = (page, selector, text) =>
  vi.waitFor(async () => expect(await page.innerText(selector)).toMatch(text), { timeout: 20_000, interval: 150 });

/** Makes the dashboard poll without waiting for its interval. */
export const triggerPoll = (page) => page.evaluate(() => document.dispatchEvent(new Event('visibilitychange')));

export function sendChat(client, system, question, fields) {
  const messages = [{ role: 'system', content: system }, ...buildChatRequest(question).messages];
  return client.postJson('/v1/chat/completions', { messages, max_tokens: 4, ...fields });
}

/** The rendered texts with a digit that an ancestor or the viewport clips horizontally, except prompts and ids. */
export const listClippedFigures = (page) =>
  page.evaluate(() => {
    const clippedTexts = [];
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const range = document.createRange();
    for (let node = walker.nextNode(); node; node = walker.nextNode()) {
      if (!/\d/.test(node.data) || node.parentElement.closest('.prompt, .lease-id, select, textarea')) continue;
      range.selectNode(node);
      const { left, right, width } = range.getBoundingClientRect();
      for (let element = node.parentElement; element && width > 0; element = element.parentElement) {
        const box = element.getBoundingClientRect();
        const clips = element === document.documentElement || getComputedStyle(element).overflowX !== 'visible';
        if (clips && (left < box.left - 0.5 || right > box.right + 0.5)) clippedTexts.push(node.data);
      }
    }
    return clippedTexts;
  });
