// FlashAttention over the paged KV cache, in which every warp both copies and computes.

// In shared memory, since the KV loop has no registers to spare.
struct QueueState {
  unsigned taskIndex, nextIndex;
};

__device__ inline QueueState& getQueueState() {
  return *reinterpret_cast<QueueState*>(dynamicSharedMemory + QUEUE_STATE_OFFSET);
}

// Also dequeues the block's next task.
template <int QUEUE_INDEX, int THREAD_COUNT>
__device__ inline void runTask(const AttentionParams& params, unsigned taskIndex) {
  const Task task(params, taskIndex);
  const WorkTile& tile = task.tile;
  const int kvHead = task.kvHead;
  const KvPipeline<THREAD_COUNT> pipeline{tile, {params, tile, kvHead}};
  pipeline.startCopies();
  QueryFragment<THREAD_COUNT> fragment(params, tile, kvHead);
  // The first KV tile's latency hides the atomic's.
  if (threadIdx.x == 0)
    getQueueState() = {taskIndex, gridDim.x + atomicAdd(&params.workspace->tileCounters[QUEUE_INDEX], 1)};
  // Warps that have no query rows only load KV tiles.
  constexpr int MMA_THREAD_COUNT = USE_WGMMA ? 128 : 32;
  const bool hasRows = toUniform(fragment.getRowThreadIndex() / MMA_THREAD_COUNT) * MMA_THREAD_COUNT / 2 <
                       tile.tokenCount * GQA_GROUP_SIZE;
  // A WGMMA descriptor must be uniform.
  const int sliceOffset = SLICE_COUNT > 1 ? toUniform(getSliceIndex()) * TILE_BYTES / SLICE_COUNT : 0;
  // The M64 kernel has neither registers nor shared memory to spare, but most of its tiles have few rows.
  constexpr bool IS_M128 = THREAD_COUNT != M64_THREAD_COUNT;
  SavedResults<THREAD_COUNT, IS_M128 * M128_REGISTER_LEVEL_COUNT, IS_M128 * M128_SHARED_LEVEL_COUNT,
               QUEUE_STATE_OFFSET + 16>
      saved;
  int kvStart = tile.kvStart;
  do {
    const int partitionEnd =
        BATCH_INVARIANCE ? min(getPartitionEnd(kvStart, params.scalars.intArgument), tile.kvEnd) : tile.kvEnd;
    fragment.resetSoftmax();
    do {
      const char* const keys = pipeline.acquireTiles(kvStart) + sliceOffset;
      if (hasRows) fragment.attendKvTile(keys, keys + TILE_BYTES, kvStart);
      kvStart += KV_TILE_SIZE;
    } while (kvStart < partitionEnd);
    // The task is loaded again, since the loop has no registers to hold it or the addresses derived from it.
    finishPartition(params, Task(params, getQueueState().taskIndex), kvStart - 1, fragment, saved);
  } while (BATCH_INVARIANCE && kvStart < tile.kvEnd);
}

// A persistent kernel: the grid fills the GPU, and each block dequeues work tiles until none is left. The launch
// configuration is therefore the same in every step, as a CUDA graph requires.
template <int QUEUE_INDEX, int THREAD_COUNT>
__device__ inline void runWorkQueue(const AttentionParams& params) {
  waitForGridDependencies();
  // The reference is read again after each task, which leaves no registers to hold the values.
  const auto& queue = params.workQueues->queues[QUEUE_INDEX];
  for (unsigned index = blockIdx.x; index < queue.tileCount * KV_HEAD_COUNT;) {
    runTask<QUEUE_INDEX, THREAD_COUNT>(params, queue.firstTile * KV_HEAD_COUNT + index);
    __syncthreads();
    index = getQueueState().nextIndex;
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(M64_THREAD_COUNT, M64_BLOCKS_PER_SM)
    pagedAttentionM64(const AttentionParams params) {
  runWorkQueue<0, M64_THREAD_COUNT>(params);
}

#if SLICE_COUNT == 1
extern "C" __global__ void __launch_bounds__(M128_THREAD_COUNT, 1) pagedAttentionM128(const AttentionParams params) {
  runWorkQueue<1, M128_THREAD_COUNT>(params);
}
#endif
