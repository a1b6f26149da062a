import { chromium } from 'playwright-core';

export const DEBIAN_PACKAGE = 'chromium-headless-shell';
export const CHROMIUM_PATH = process.env.CHROMIUM_PATH ?? `/usr/bin/${DEBIAN_PACKAGE}`;

export const launchChromium = () =>
  chromium.launch({ executablePath: CHROMIUM_PATH, args: ['--disable-gpu', '--disable-lcd-text'] });
