import type { RopeSpec } from '../../model/model-spec.ts';
import type { FloatType } from '../../model/weights/stored-tensor.ts';
import type { Graph } from './onnx/graph.ts';
import { addChunkedFloatConstant } from './weight-constants.ts';

/** A shortened table keeps a whole number of the GPU kernels' vectors. */
const TABLE_WIDTH_ALIGNMENT = 8;

/** Trailing zero frequencies rotate nothing, so the tables omit them. They are three quarters of proportional RoPE's. */
export function getRopeTableWidth({ inverseFrequencies, attentionFactor = 1 }: RopeSpec): number {
  if (attentionFactor !== 1) return inverseFrequencies.length;
  const usedCount = Math.max(1, inverseFrequencies.findLastIndex((frequency) => frequency !== 0) + 1);
  return Math.min(inverseFrequencies.length, Math.ceil(usedCount / TABLE_WIDTH_ALIGNMENT) * TABLE_WIDTH_ALIGNMENT);
}

/** Returns the names of the cosine and sine tables. Angles are rounded to f32, as in training. */
export function addRopeConstants(
  graph: Graph,
  type: FloatType,
  rope: RopeSpec,
  positionCount: number,
): [string, string] {
  const { inverseFrequencies, attentionFactor = 1 } = rope;
  const width = getRopeTableWidth(rope);
  const addTable = (trigFunction: (angle: number) => number) =>
    addChunkedFloatConstant(graph, type, [positionCount, width], (startPosition, endPosition) => {
      const rows = new Float32Array((endPosition - startPosition) * width);
      for (let position = startPosition, offset = 0; position < endPosition; position++) {
        for (let i = 0; i < width; i++) {
          rows[offset++] = trigFunction(Math.fround(position * inverseFrequencies[i]!)) * attentionFactor;
        }
      }
      return rows;
    });
  return [addTable(Math.cos), addTable(Math.sin)];
}
