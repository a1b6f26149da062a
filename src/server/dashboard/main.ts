import { HttpError, hasApiKey, setApiKey } from './api-client.ts';
import { Dashboard } from './dashboard.ts';
import { getElement, updateChildren } from './dom.ts';
import { Playground } from './playground.ts';
import { formatTime } from './text-format.ts';

const POLL_INTERVAL_MS = 2000;
/** A background tab still updates its charts and its title. */
const HIDDEN_POLL_INTERVAL_MS = 30_000;

const dashboard = new Dashboard(new Playground());
let isPaused = false;
let pollNow = () => {};

function renderStatus(state: 'live' | 'paused' | 'down', text: string, outageText?: string): void {
  updateChildren(getElement('outage'), outageText);
  getElement('status').className = state;
  updateChildren(getElement('status'), text);
}

function showSignInForm({ message }: HttpError): void {
  for (const id of ['dashboard', 'controls', 'viewer', 'status', 'outage']) getElement(id).hidden = true;
  getElement('sign-in').hidden = false;
  updateChildren(getElement('api-key-error'), hasApiKey() && message);
  getElement('api-key').focus();
}

async function runPollLoop(): Promise<void> {
  let staleNote = '';
  for (;;) {
    // Created first, so that a `pollNow` during this poll starts the next one at once.
    const { promise: nextPoll, resolve } = Promise.withResolvers<void>();
    pollNow = resolve;
    const wasPaused = isPaused;
    try {
      await dashboard.refresh(wasPaused);
      if (wasPaused) renderStatus('paused', 'Paused');
      else {
        renderStatus('live', 'Live');
        staleNote = ` The panels show the state at ${formatTime(Date.now())}.`;
      }
    } catch (error) {
      if (error instanceof HttpError && error.status === 401) return showSignInForm(error);
      renderStatus('down', 'Offline', `${(error as Error).message} Retrying.${staleNote}`);
    }
    setTimeout(resolve, document.hidden ? HIDDEN_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
    await nextPoll;
  }
}

document.addEventListener('visibilitychange', () => pollNow());
getElement('pause').addEventListener('click', () => {
  isPaused = !isPaused;
  updateChildren(getElement('pause'), isPaused ? 'Resume' : 'Pause');
  pollNow();
});
getElement('sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  setApiKey(getElement<HTMLInputElement>('api-key').value.trim());
});
getElement('sign-out').hidden = !hasApiKey();
getElement('sign-out').addEventListener('click', () => setApiKey(undefined));
await runPollLoop();
