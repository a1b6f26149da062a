import { afterAll, beforeEach, expect, it } from 'vitest';
import {
  listClippedFigures,
  MARKUP,
  openDashboard,
  PHONE_VIEWPORT,
  triggerPoll,
  waitForText,
} from '../../support/browser/dashboard-page.ts';
import { AGENT_TEMPLATE, startTestServer } from '../../support/test-server.ts';

const LAST_TURN = '.turn:last-child';

const limits = { maxModelLength: 1024, maxBatchTokens: 1024 };
const server = await startTestServer({ scripted: true, manual: true, chatTemplatePath: AGENT_TEMPLATE, limits });
/** The engine stops at this step, which leaves a reply unfinished. */
let stepLimit;
const stepTimer = setInterval(() => {
  for (let count = 0; count < 20 && server.runner.steps < stepLimit; count++) server.engine.step();
}, 20);
afterAll(() => clearInterval(stepTimer));
beforeEach(async () => {
  stepLimit = Infinity;
  await server.request('DELETE', '/cache');
});

const getLastPrompt = () => server.model.decodeRawText(server.submitted.at(-1).promptTokenIds);

async function sendMessage(page, message, expectedText = 'tokens reused') {
  await page.fill('#user-message', message);
  await page.keyboard.press('Enter');
  await waitForText(page, LAST_TURN, expectedText);
}

it('is on the first screen, remembers earlier turns, and explains the reuse of each', async () => {
  const page = await openDashboard(server, { viewport: PHONE_VIEWPORT });
  await waitForText(page, '#status', 'Live');
  for (const viewport of [{ width: 1366, height: 650 }, { width: 768, height: 1024 }, PHONE_VIEWPORT]) {
    await page.setViewportSize(viewport);
    const { y, height } = await page.locator('#send').boundingBox();
    expect(y + height).toBeLessThan(viewport.height);
  }
  server.setScriptedOutput(MARKUP);
  await sendMessage(page, MARKUP, /first seen\s+0 of \d+ tokens reused.*This prompt is new/s);
  expect(await page.locator('.user-text, .completion').allInnerTexts()).toEqual([MARKUP, MARKUP]);
  const firstPromptLength = server.submitted.at(-1).promptTokenIds.length;

  server.setScriptedOutput('<think>\nTwo days.\n</think>\n\nOn Friday.');
  await sendMessage(page, 'When?', `hit\n${firstPromptLength + MARKUP.length} of `);
  expect(getLastPrompt()).toContain(`assistant\n${MARKUP}<|im_end|>\n<|im_start|>user\nWhen?`);
  expect(await page.textContent(`${LAST_TURN} .reasoning > div`)).toBe('Two days.');
  expect(await page.innerText(`${LAST_TURN} .completion`)).toBe('On Friday.');

  await page.check('#prepend-timestamp');
  await sendMessage(page, 'Now?', /tokens lost from message 0|The start of the prompt changed/);
  await sendMessage(page, 'And now?', /timestamp.*Before.*The time is.*tokens lost from message 0/s);
  expect(await listClippedFigures(page)).toEqual([]);

  // The excerpt quotes a prompt that the server no longer has. The conversation is the user's own.
  await server.request('DELETE', '/cache');
  await triggerPoll(page);
  await waitForText(page, LAST_TURN, 'The text is withheld');
  expect(await page.textContent('#chat')).not.toContain('The time is');

  await page.click('#clear');
  await sendMessage(page, 'Again');
  expect(getLastPrompt()).not.toContain('When?');
  expect(await page.locator('.turn').count()).toBe(1);
});

it('streams a reply, stops it, and reports truncation and errors', async () => {
  const page = await openDashboard(server);
  server.setScriptedOutput('abcdefghij'.repeat(30));
  stepLimit = server.runner.steps + 5;
  await sendMessage(page, 'Stream', /abcde$/);
  await page.click('#stop');
  await waitForText(page, LAST_TURN, 'Stopped.');
  await waitForText(page, LAST_TURN, 'tokens reused');
  stepLimit = Infinity;
  await server.waitUntilIdle();
  expect(await page.evaluate(() => document.activeElement.id)).toBe('user-message');

  await sendMessage(page, 'Continue');
  expect(getLastPrompt()).toContain('assistant\nabcde<|im_end|>');
  expect(await page.innerText(`${LAST_TURN} .completion`)).toHaveLength(300);
  expect(await page.innerText(`${LAST_TURN} .notice`)).toBe('');

  await page.click('#chat-settings summary');
  await page.fill('#max-tokens', '7');
  await sendMessage(page, 'Short', /abcdefg\s+Cut off after 7 tokens. Raise "Max tokens"/);
  await page.fill('#max-tokens', '1000');
  await sendMessage(page, 'Long'.repeat(50), /Cut off after \d+ tokens. The context is full/);
  await sendMessage(page, 'Too long', 'maximum context length is 1024 tokens');
  expect(await page.inputValue('#user-message')).toBe('Too long');

  const body = 'data: {"id":"x","choices":[{"delta":{"content":"Half"}}]}\n\n';
  for (const [handleRoute, expectedText] of [
    [(route) => route.abort(), /^Retry\s+No response from the server.$/],
    [(route) => route.fulfill({ status: 502, body: '<h1>Bad Gateway</h1>' }), 'The server returned HTTP 502.'],
    [(route) => route.fulfill({ body }), /Half\s+The connection to the server was lost/],
    [(route) => route.fulfill({ body: `${body}data: {"error":{"message":"Engine failed."}}\n\n` }), 'Engine failed.'],
  ]) {
    await page.route('**/v1/chat/completions', handleRoute);
    await sendMessage(page, 'Retry', expectedText);
  }
});

it('highlights the reused part of a prompt, with and without the chat template', async () => {
  const page = await openDashboard(server);
  server.setScriptedOutput('Oh');
  await page.click('#chat-settings summary');
  for (const isRaw of [false, true]) {
    await page.setChecked('#raw', isRaw);
    // The two emoji share their leading bytes, so the cached prefix ends inside a character.
    await sendMessage(page, 'I feel 😀 today');
    await page.click('#clear');
    await sendMessage(page, `I feel 😢 today ${MARKUP}`);
    await page.click('.turn-reuse summary');
    await waitForText(page, 'mark.reused', /bicycle shop.*I feel $/s);
    expect(await page.innerText('.transcript .computed')).toContain(`😢 today ${MARKUP}`);
    await sendMessage(page, 'Next');
    expect(getLastPrompt().endsWith(`${MARKUP}Oh\nNext`)).toBe(isRaw);
    await page.click('#clear');
  }
});
