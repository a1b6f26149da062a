import { isUtf8 } from 'node:buffer';
import { mapLazily } from '../../common/json/json-chunks.ts';
import type { LogprobEntry } from '../../generation/generation.ts';

/** OpenAI's substitute for -Infinity, which JSON cannot represent. */
const MIN_LOGPROB = -9999;

export function formatChatLogprobs(tokens: readonly LogprobEntry[]): object {
  return { content: mapLazily(tokens, formatTokenLogprob), refusal: null };
}

export function formatTokenLogprob(token: LogprobEntry) {
  const formatEntry = ({ bytes, logprob }: Pick<LogprobEntry, 'bytes' | 'logprob'>) => ({
    token: formatToken(bytes),
    logprob: clampLogprob(logprob),
    bytes: [...bytes],
  });
  return { ...formatEntry(token), top_logprobs: token.alternatives.map(formatEntry) };
}

export function formatTextLogprobs(tokens: readonly LogprobEntry[]): object {
  // This format includes the sampled token even if it is not among the top k.
  const formatTopLogprobs = (token: LogprobEntry) => {
    // A null-prototype object starts in dictionary mode, so V8 creates no hidden class for each set of tokens.
    const logprobsByToken: Record<string, number | null> = Object.create(null);
    for (const { bytes, logprob } of [...token.alternatives, token])
      logprobsByToken[formatToken(bytes)] = clampLogprob(logprob);
    return logprobsByToken;
  };
  return {
    tokens: mapLazily(tokens, (token) => formatToken(token.bytes)),
    token_logprobs: mapLazily(tokens, (token) => clampLogprob(token.logprob)),
    top_logprobs: mapLazily(tokens, (token) => (token.logprob === null ? null : formatTopLogprobs(token))),
    text_offset: mapLazily(tokens, (token) => token.textOffset),
  };
}

/** Returns the token's text, or its escaped bytes if they are not valid UTF-8. */
export function formatToken(bytes: Uint8Array): string {
  const buffer = Buffer.from(bytes);
  return isUtf8(buffer) ? buffer.toString() : `bytes:${buffer.toString('hex').replace(/../g, '\\x$&')}`;
}

function clampLogprob(logprob: number | null): number | null {
  return logprob === null ? null : Math.max(logprob, MIN_LOGPROB);
}
