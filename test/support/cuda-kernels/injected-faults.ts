/** Edits of the kernels' source, as [text, replacement]. */
export const INJECTED_FAULTS = {
  // How NVRTC 13.0.88 miscompiles WGMMA at head size 64.
  'query fragments that are overwritten after the first tile': [
    'row.max = newMax;',
    'row.max = newMax, queries[0][r] = queries[0][2 + r] = packHalf2(scores[0][2 * r], scores[1][2 * r]);',
  ],
  'a sliding window that is one position too long': ['i % 2)) >= windowSize', 'i % 2)) > windowSize'],
  'wrong queries in the upper half of each warp of an M64 tile': [
    'query[c].pairs[threadIdx.x % 4]',
    'THREAD_COUNT == M64_THREAD_COUNT && r ? 0 : query[c].pairs[threadIdx.x % 4]',
  ],
  "wrong queries in an M64 tile's last warp": [
    'query[c].pairs[threadIdx.x % 4]',
    'THREAD_COUNT == M64_THREAD_COUNT && getRowThreadIndex() >= 96 ? 0 : query[c].pairs[threadIdx.x % 4]',
  ],
  'M128 tiles that are skipped': ['queues[1].tileCount > 0', 'queues[1].tileCount < 0'],
  "a second M64 team that uses the first one's stages": [
    '(team * STAGE_COUNT + stageCursor.index)',
    'stageCursor.index',
  ],
  'a stage that is released before its values are read': [
    'waitForGemmTile<0>(fragment.accumulators), releaseStage();',
    'releaseStage(), synchronizeWarps<4, 2>(threadIdx.x / 128), waitForGemmTile<0>(fragment.accumulators);',
  ],
  "accumulators that keep the previous partition's values": ['factors = {0, 0}', 'factors = {1, 1}'],
  'split-KV results that are combined without their weights': ['exp2Approx(later.max - newMax)', '1'],
  'RoPE in the wrong direction': ['- second * sines[i]', '+ second * sines[i]'],
  'a partial RoPE that pairs the wrong columns': ['? unsigned(params.rotaryDistance) : 1', '? HEAD_SIZE / 16 : 1'],
  "a window block's wrong page": [' + int(pageTableColumn)', ''],
  'an output gate that is skipped without split-KV': [' || params.hasOutputGate', ''],
};

/** Each keeps the outputs within the tolerance. */
export const INJECTED_INVARIANCE_FAULTS = {
  'a combine kernel that ignores segments': ['__float_as_uint(batch[i].stats.sum) >> 31', 'true'],
  'M128 tiles that ignore segments': [
    'toUniform(getMergeEnd(params, getTask().tile, kvStart))',
    'IS_M128 && kvStart == 0 ? min(2048, kvEnd) : toUniform(getMergeEnd(params, getTask().tile, kvStart))',
  ],
};

export const INJECTED_FP8_AND_SINK_FAULTS = {
  "another head's sink": ['params.sinks[head]', 'params.sinks[0]'],
  "another position's FP8 scale": ['source.scales + part.threadRow', 'source.scales + (part.threadRow & ~1)'],
  'FP8 values that are truncated': ['bits + 0x7ffff + (bits >> 20 & 1) >> 20', 'bits >> 20'],
};

export const INJECTED_ROW_FAULTS = {
  'a norm that adds only the first warp': ['lane < blockDim.x / 32 ?', 'lane < 1 ?'],
  'logits that are not capped': ['tanhf(', '('],
  'the wrong activation function': ['intArgument == SILU', 'intArgument != SILU'],
};

export const INJECTED_SAMPLING_FAULTS = {
  'draft tokens that the penalties do not count': ['draft < job.draftCount', 'draft < 0'],
  'keys that are lost when a bin exceeds shared memory': [
    'keyCount <= MAX_SHARED_KEYS;',
    '(keyCount = min(keyCount, 4096u));',
  ],
};

export const INJECTED_EXPERT_FAULTS = {
  'a tie that goes to the higher expert': [
    '~warpReduceMax(laneKey == key ? ~laneExpert',
    'warpReduceMax(laneKey == key ? laneExpert',
  ],
  'pairs that are overwritten after the first 512 tokens': ['pairs[foundCount +', 'pairs[(token < 512) * foundCount +'],
  "another expert's routing weight": ['weights[pair] * values', 'weights[pair - rank] * values'],
};

export const INJECTED_MTP_FAULTS = {
  'a hidden state that is read from the wrong unit': ['chunk / unitChunkCount, unitSize', '0, unitSize'],
  "a rescoring with another row's input": ['lmHeadInput + blockIdx.x * chunkCount', 'lmHeadInput'],
};
