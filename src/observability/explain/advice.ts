import type { MissCause, Warning, WarningKind } from './explanation.ts';

export const CAUSE_FIXES: Readonly<Record<MissCause, string>> = {
  timestamp: 'Move the date or time after the stable text, such as into the last user message, or make it coarser.',
  identifier: 'Move the name, tier or id after the stable text, or send it as metadata.',
  whitespace: 'Build the prompt from one constant, so that its spaces and line endings are the same each time.',
  reordered: 'Sort documents and examples by a fixed key, such as their id, before building the prompt.',
  tools_changed: 'Send the same tools in the same order each time, and narrow the choice with tool_choice.',
  history_edited: 'Only append to a conversation; if it must be trimmed, do so seldom and in large steps.',
  dynamic_first: 'Put the text that stays the same first, and the text that changes after it.',
  template:
    'The chat template rendered the same messages differently: keep its arguments fixed, or set --template-date or --chat-template.',
  other:
    'Keep the text at this position the same between requests, and change it only with a new version of the prompt.',
  evicted: 'Raise --kv-memory or --host-cache, add a disk tier, or keep the prefix with a breakpoint or a pin.',
  expired: 'Request a longer TTL, renew the prefix before it expires, or pin it.',
  missing_checkpoint:
    'The model can resume only at a checkpoint: end the shared text with a breakpoint or make it the system prompt, and raise --kv-memory if checkpoints are evicted.',
  missing_logprobs:
    'Scoring reuses only tokens that were scored before, with at least as many alternatives: keep logprobs the same between requests.',
};

export const WARNING_FIXES: Readonly<Record<WarningKind, string>> = {
  retry_loop: 'The same prompt keeps being cut off by its token limit: raise the limit, and stop after three retries.',
  no_breakpoint: 'Add cache_control after the stable text: without it, Anthropic would not cache this prefix.',
  under_minimum:
    "The prefix is shorter than the vendor's minimum, so the vendor would not cache it: aim for twice that.",
  breakpoint_after_change:
    'Put a breakpoint at the end of the stable text: every one here comes after text that changes.',
  writes_never_read: 'Prefixes are written and never read: drop the breakpoints from prompts that are sent only once.',
  cold_burst: 'Requests queued behind one cold prefix: warm it before the traffic comes, with --warm or /cache/warm.',
  idle_named_cache: 'A named cache costs more to store than its reads save: delete it or shorten its TTL.',
};

export function createWarning(kind: WarningKind): Warning {
  return { kind, fix: WARNING_FIXES[kind] };
}
