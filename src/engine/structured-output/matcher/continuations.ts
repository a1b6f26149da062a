import { type Continuation, createLiteralFrame, type Frame } from './frame.ts';

/** Adds `frame` at most once in a step, however many branches lead to it. */
export function expectFrame(frame: Frame): Continuation {
  return (step) => {
    if (!step.frames.includes(frame)) step.frames.push(frame);
  };
}

export function expectAny(...options: readonly Continuation[]): Continuation {
  return (step) => {
    for (const option of options) option(step);
  };
}

export function expectText(text: string, next: Continuation): Continuation {
  return text === '' ? next : expectFrame(createLiteralFrame(text, next));
}

export function allowText(text: string, next: Continuation): Continuation {
  return expectAny(expectText(text, next), next);
}

export const END = expectFrame({ canEnd: true, advance() {} });
