import type { Conversation } from './conversation.ts';
import { createSeededFractions } from './seeded-random.ts';

export interface AgentSessionShape {
  readonly sessionCount: number;
  /** The mean prompt length. */
  readonly historyTokens: number;
  /** The median time between a response and the session's next request. */
  readonly thinkTimeMs: number;
  /** The mean tokens that a turn adds to the prompt, besides the previous output. */
  readonly newTokens?: number;
  /** The mean output length. */
  readonly outputTokens?: number;
}

const MIN_TURN_COUNT = 6;
const MAX_TURN_COUNT = 14;
/** The means of recorded coding agents. Shorter histories scale them down. */
const MAX_NEW_TOKENS = 1600;
const MAX_OUTPUT_TOKENS = 400;
/** Limits a log-normal sample to about 7 times its median, so that no single sample determines the total time. */
const MAX_NORMAL_DEVIATION = 2;
/** The mean of that distribution. */
const LOG_NORMAL_MEAN = 1.56;

/** Log-normal samples with a median of 1 and a sigma of 1, which is about the spread of coding agents' turns. */
function createLogNormalSamples(key: string, count: number): number[] {
  const fractions = createSeededFractions(key, 2 * count);
  return Array.from({ length: count }, (_, index) => {
    const radius = Math.sqrt(-2 * Math.log(1 - fractions[2 * index]!));
    return Math.exp(Math.min(MAX_NORMAL_DEVIATION, radius * Math.cos(2 * Math.PI * fractions[2 * index + 1]!)));
  });
}

/**
 * Sessions that share no prefix. Their mean prompt lengths are evenly spaced between 0.5 and 1.5 times `historyTokens`.
 * `shapeKey` seeds the lengths and think times, and `contentKey` the tokens.
 */
export function buildAgentSessions(shape: AgentSessionShape, shapeKey: string, contentKey: string): Conversation[] {
  const { sessionCount, historyTokens, thinkTimeMs } = shape;
  const {
    newTokens = Math.min(MAX_NEW_TOKENS, historyTokens / 32),
    outputTokens = Math.min(MAX_OUTPUT_TOKENS, historyTokens / 64),
  } = shape;
  const sortKeys = createSeededFractions(`${shapeKey}/order`, sessionCount);
  const sizeRanks = [...sortKeys.keys()].sort((first, second) => sortKeys[first]! - sortKeys[second]!);
  return sizeRanks.map((sizeRank, session) => {
    const key = `${shapeKey}/${session}`;
    const turnCount =
      MIN_TURN_COUNT + Math.floor(createSeededFractions(key, 1)[0]! * (MAX_TURN_COUNT - MIN_TURN_COUNT + 1));
    const createLengths = (name: string, mean: number) =>
      createLogNormalSamples(`${key}/${name}`, turnCount).map((sample) =>
        Math.max(1, Math.round((sample * mean) / LOG_NORMAL_MEAN)),
      );
    const [inputLengths, outputLengths] = [createLengths('input', newTokens), createLengths('output', outputTokens)];
    const meanLength = historyTokens * (0.5 + (sizeRank + 0.5) / sessionCount);
    inputLengths[0] = Math.max(1, Math.round(meanLength - ((turnCount - 1) * (newTokens + outputTokens)) / 2));
    return createLogNormalSamples(`${key}/think`, turnCount).map((sample, turn) => ({
      segments: [{ key: `${contentKey}/${session}/${turn}`, tokenCount: inputLengths[turn]!, role: 'user' }],
      outputTokens: outputLengths[turn]!,
      thinkTimeMs: turn === 0 ? 0 : sample * thinkTimeMs,
    }));
  });
}

/** The length of the session after its last response. */
export function countSessionTokens(session: Conversation): number {
  return session.reduce((sum, { segments, outputTokens }) => sum + segments[0]!.tokenCount + outputTokens, 0);
}
