import { expect, it, onTestFinished } from 'vitest';
import { renderHtml } from '../../../src/tools/report/html.ts';
import { launchChromium } from '../../support/browser/chromium.ts';

function createMeasurement(ms) {
  const percentiles = { p50: ms, p90: ms, p99: ms };
  const totals = { requests: 1, requestsPerSecond: 1, clientCpuShare: 0, faults: [], notes: [] };
  const times = { roundsMs: [ms], medianMs: ms, latencyMs: percentiles, ttftMs: percentiles };
  return { name: 'server', url: 'http://127.0.0.1', model: 'model', ...totals, ...times };
}

const createRow = (serverMs, peerMs) => ({
  ...{ workload: 'chat', title: 'Chat', description: '8 turns', metric: 'ttft' },
  ...{ seed: 1, runId: 'a', startedAt: '', clientMachine: '' },
  server: createMeasurement(serverMs),
  peer: {
    ...createMeasurement(peerMs),
    ...(peerMs === undefined && { medianMs: 1, roundsMs: [1], ttftMs: undefined }),
  },
});

it('draws all bars of a chart on one scale, legibly at 360 px, and none for a missing value', async () => {
  const browser = await launchChromium();
  onTestFinished(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 360, height: 640 } });
  await page.setContent(renderHtml({ rows: [createRow(10, 20), createRow(120, 240), createRow(60)] }));
  const chart = page.locator('svg', { hasText: 'Time to first token, p50' });
  const widths = await chart.locator('rect').evaluateAll((bars) => bars.map((bar) => bar.getBBox().width));
  expect(widths.map((width) => 10 * Math.round(width / widths[0]))).toEqual([10, 20, 120, 240, 60]);
  expect((await chart.locator('text', { hasText: '240 ms' }).boundingBox()).height).toBeGreaterThan(10);
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(360);
});
