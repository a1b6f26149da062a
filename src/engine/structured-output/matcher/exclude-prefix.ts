import { advanceFrames, type Frame, REJECT } from './frame.ts';

/** Reads what `frame` reads, except for a text that starts with `bytes`, which is from `toByteString`. */
export function excludePrefix(frame: Frame, bytes: string): Frame {
  return {
    canEnd: frame.canEnd,
    advance(byte, step) {
      if (byte !== bytes.charCodeAt(0)) return frame.advance(byte, step);
      if (bytes.length === 1) return;
      for (const next of advanceFrames([frame], byte, step.input, step.position - 1))
        step.frames.push(excludePrefix(next, bytes.slice(1)));
    },
    createScanner(maxTokenBytes) {
      const scanner = frame.createScanner!(maxTokenBytes);
      const isPrefixBefore = [true];
      return {
        key: `${scanner.key} except ${bytes}`,
        canEndAt: (index) => scanner.canEndAt(index),
        scan(index, byte) {
          const isPrefix = isPrefixBefore[index]! && byte === bytes.charCodeAt(index);
          isPrefixBefore[index + 1] = isPrefix;
          return isPrefix && index === bytes.length - 1 ? REJECT : scanner.scan(index, byte);
        },
      };
    },
  };
}
