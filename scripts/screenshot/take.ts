// Captures docs/images/dashboard.png from the default model under two minutes of traffic: npm run screenshot
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { startServer } from '../../src/server/start-server.ts';
import { launchChromium } from '../../test/support/browser/chromium.ts';
import { sendTraffic } from './traffic.ts';

if (spawnSync('pngquant', ['--version']).error) {
  console.error('Install pngquant, which compresses the image.');
  process.exit(1);
}

const MIB = 2 ** 20;
const QUESTIONS = [
  'How many days does a full service take?',
  'When are you open?',
  'Can you mend a puncture?',
  'And on Saturday?',
];
const dataDirectory = mkdtempSync(join(tmpdir(), 'reprise-screenshot-'));
const server = await startServer({
  model: 'HuggingFaceTB/SmolLM2-135M-Instruct',
  port: 0,
  runner: { kvTokens: 16_384 },
  hostCacheBytes: 512 * MIB,
  dataDirectory,
});
const browser = await launchChromium();
try {
  const page = await browser.newPage({
    viewport: { width: 1440, height: 1230 },
    colorScheme: 'dark',
  });
  await page.goto(server.url);
  await sendTraffic(server.url, 110_000);
  await page.click('#chat-settings summary');
  await page.fill('#temperature', '0');
  await page.click('#chat-settings summary');
  for (const [index, question] of QUESTIONS.entries()) {
    await page.setChecked('#prepend-timestamp', index >= 2);
    await page.fill('#user-message', question);
    await page.click('#send');
    await page.locator('.result-summary').nth(index).waitFor();
  }
  await page.getByText('0 running').waitFor();
  await page.mouse.move(0, 0);
  const output = resolvePackagePath('docs/images/dashboard.png');
  const input = await page.screenshot();
  execFileSync('pngquant', ['--force', '--nofs', '--output', output, '-'], { input });
} finally {
  await browser.close();
  await server.close();
  rmSync(dataDirectory, { recursive: true });
}
