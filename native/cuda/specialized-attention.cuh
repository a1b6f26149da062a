// Warp-specialized FlashAttention for Hopper. A persistent block has two consumer warpgroups and a producer, which
// dequeues tasks and copies their KV tiles ahead of the consumers, across tasks. The block first runs M128 tasks with
// both consumers as one team, and then M64 tasks with each as a team of its own.

constexpr int CONSUMER_THREAD_COUNT = 2 * WARPGROUP_SIZE, TASK_RING_SIZE = 4;

template <bool IS_M128>
class AttentionTeam {
  static constexpr int TEAM_COUNT = IS_M128 ? 1 : 2, CONSUMER_COUNT = CONSUMER_THREAD_COUNT / TEAM_COUNT,
                       PRODUCER_COUNT = WARPGROUP_SIZE / TEAM_COUNT,
                       STAGE_COUNT = IS_M128 ? M128_STAGE_COUNT : M64_STAGE_COUNT, STAGE_BYTES = 2 * TILE_BYTES;

  struct State {
    // A task without tokens ends the queue.
    Task tasks[TASK_RING_SIZE];
    RingBarriers<TASK_RING_SIZE> taskBarriers;
    RingBarriers<STAGE_COUNT> stageBarriers;
  };
  static_assert(sizeof(State) <= TEAM_STATE_BYTES);

  using Fragment = QueryFragment<CONSUMER_COUNT>;
  // Earlier segments are in shared memory for M128, and in global memory for M64, most of whose tiles have few rows.
  using Saved = SavedResults<CONSUMER_THREAD_COUNT, 1, IS_M128, M128_STAGE_COUNT * STAGE_BYTES>;

  const AttentionParams& params;
  const unsigned team;
  RingCursor<TASK_RING_SIZE> taskCursor;
  RingCursor<STAGE_COUNT> stageCursor;

  __device__ State& getState() const {
    return *reinterpret_cast<State*>(dynamicSharedMemory + TEAM_STATE_OFFSET + (IS_M128 ? 2 : team) * TEAM_STATE_BYTES);
  }

  // A stage has one KV tile's keys, and then the previous tile's values, which are used at the same time.
  __device__ char* getStage() const {
    return dynamicSharedMemory + (team * STAGE_COUNT + stageCursor.index) * STAGE_BYTES;
  }

  __device__ const Task& getTask() const { return getState().tasks[taskCursor.index]; }

  // Returns false at the end of the queue.
  __device__ bool waitForTask() const {
    getState().taskBarriers.waitUntilFull(taskCursor);
    return toUniform(getTask().tile.tokenCount) > 0;
  }

  // A team's first task in the step's first queue is fixed, so it loads before the previous kernel resets the counter.
  __device__ void dequeueTask(bool isFirstTask) const {
    const auto& queues = params.workQueues->queues;
    const bool isFirstQueue = IS_M128 || queues[1].tileCount == 0;
    const unsigned index = isFirstQueue && isFirstTask ? team * gridDim.x + blockIdx.x
                                                       : isFirstQueue * TEAM_COUNT * gridDim.x +
                                                             atomicAdd(&params.workspace->tileCounters[IS_M128], 1);
    State& state = getState();
    state.taskBarriers.waitUntilEmpty(taskCursor);
    if (index < queues[IS_M128].tileCount * KV_HEAD_COUNT)
      state.tasks[taskCursor.index] = Task(params, queues[IS_M128].firstTile * KV_HEAD_COUNT + index);
    else
      state.tasks[taskCursor.index].tile.tokenCount = 0;
    arriveAtBarrier(state.taskBarriers.full[taskCursor.index]);
  }

  __device__ void copyTaskStages() {
    const Task& task = getTask();
    auto& barriers = getState().stageBarriers;
    const int kvEnd = task.tile.kvEnd;
    size_t offset = 0;
    NO_UNROLL
    for (int kvStart = task.tile.kvStart; kvStart < kvEnd + KV_TILE_SIZE; kvStart += KV_TILE_SIZE) {
      const Chunk* const values = params.valueCache + params.valueOffset + offset;
      if (kvStart < kvEnd)
        offset = params.getCacheOffset(task.tile.pageTableOffset + kvStart / KV_PAGE_SIZE, kvStart, task.kvHead);
      barriers.waitUntilEmpty(stageCursor);
      if (kvStart + KV_TILE_SIZE > task.tile.cachedEnd) waitForGridDependencies();
      if (kvStart > task.tile.kvStart)
        copyTileAsync<PRODUCER_COUNT>(getStage() + TILE_BYTES, values, kvEnd - kvStart + KV_TILE_SIZE);
      if (kvStart < kvEnd)
        copyTileAsync<PRODUCER_COUNT>(getStage(), params.keyCache + params.keyOffset + offset, kvEnd - kvStart);
      arriveAfterAsyncCopies(barriers.full[stageCursor.index]);
      stageCursor.advance();
    }
  }

  __device__ void waitForStage(RingCursor<STAGE_COUNT> cursor) const {
    getState().stageBarriers.waitUntilFull(cursor);
    fenceWgmmaOperands();
  }

  __device__ void releaseStage() {
    if (threadIdx.x % 32 == 0) arriveAtBarrier(getState().stageBarriers.empty[stageCursor.index]);
    stageCursor.advance();
  }

  // Attends to the KV tiles from `kvStart` to `partitionEnd`. `weights` has the first one's weights, and then those of
  // the tile at `partitionEnd`. A tile's softmax overlaps the previous tile's PV, even across partitions, but the
  // arithmetic is that of `attendKvTile`. Returns the next partition's statistics.
  __device__ LaneStats attendPartition(Fragment& fragment, TileWeights& weights, int& kvStart, int partitionEnd,
                                       int kvEnd) {
    // Clears the previous partition's accumulators.
    float2 factors = {0, 0};
    LaneStats partitionStats;
    const auto startValueGemm = [&] {
      fragment.rescaleAccumulators(factors);
      startGemmTile<true>(fragment.accumulators, weights, getStage() + TILE_BYTES);
    };
    const auto finishValueGemm = [&] { waitForGemmTile<0>(fragment.accumulators), releaseStage(); };
    do {
      if (!IS_M128) waitForStage(stageCursor);
      kvStart += KV_TILE_SIZE;
      partitionStats = fragment.stats;
      if (kvStart >= kvEnd) {
        startValueGemm(), finishValueGemm();
        break;
      }
      TileScores scores = {};
      startGemmTile<false>(scores, fragment.queries, getStage());
      startValueGemm();
      if (kvStart >= partitionEnd) fragment.stats = {};
      waitForGemmTile<1>(scores);
      factors = fragment.applySoftmax(scores, kvStart);
      pinAccumulators(scores);
      // Without this loop between them, the compiler moves the wait for PV above the softmax. M64 tiles are bound by
      // memory, so they release their stage first.
      if (auto next = stageCursor; IS_M128) next.advance(), waitForStage(next);
      finishValueGemm();
      packWeights(weights, scores);
    } while (kvStart < partitionEnd);
    const LaneStats nextStats = fragment.stats;
    fragment.stats = partitionStats;
    return nextStats;
  }

  __device__ void runTask() {
    const int kvEnd = toUniform(getTask().tile.kvEnd);
    int kvStart = toUniform(getTask().tile.kvStart);
    Fragment fragment(params, getTask().tile, getTask().kvHead);
    fragment.resetSoftmax();
    Saved saved;
    TileScores scores = {};
    TileWeights weights;
    waitForStage(stageCursor);
    gemmTile<false>(scores, fragment.queries, getStage());
    releaseStage();
    fragment.applySoftmax(scores, kvStart);
    packWeights(weights, scores);
    if (IS_M128) waitForStage(stageCursor);
    do {
      // Up to `mergeEnd`, all that `finishPartition` would do is to merge into registers.
      const int mergeEnd = toUniform(getMergeEnd(params, getTask().tile, kvStart));
      const int sizeMask = getPartitionSize(kvStart, params.scalars.intArgument) - 1;
      for (bool isSaved = false;; isSaved = true) {
        const int partitionEnd = BATCH_INVARIANCE ? min((kvStart | sizeMask) + 1, kvEnd) : kvEnd;
        const LaneStats nextStats = attendPartition(fragment, weights, kvStart, partitionEnd, kvEnd);
        const bool isMerged = BATCH_INVARIANCE && kvStart < mergeEnd;
        if (isMerged) {
          UNROLL
          for (int r = 0; r < 2; r++)
            saved.partitions.saveRow(params, r, saved.partitions.mergeRow(params, r, isSaved, fragment.getRowResult(r)));
        } else {
          finishPartition(params, getTask(), kvStart - 1, fragment, saved);
        }
        fragment.stats = nextStats;
        if (!isMerged) break;
      }
    } while (kvStart < kvEnd);
  }

 public:
  __device__ AttentionTeam(const AttentionParams& params, unsigned team = 0) : params(params), team(team) {}

  __device__ void initializeBarriers(unsigned index) const {
    State& state = getState();
    state.taskBarriers.initialize(index, 1, CONSUMER_COUNT);
    state.stageBarriers.initialize(index, PRODUCER_COUNT, CONSUMER_COUNT / 32);
  }

  __device__ void produce() {
    for (bool isFirstTask = true;; isFirstTask = false, taskCursor.advance()) {
      if (threadIdx.x % PRODUCER_COUNT == 0) dequeueTask(isFirstTask);
      // A thread must outlive its copies.
      if (!waitForTask()) return waitForAsyncCopies();
      copyTaskStages();
      waitForGridDependencies();
    }
  }

  __device__ void consume() {
    for (; waitForTask(); taskCursor.advance()) {
      runTask();
      arriveAtBarrier(getState().taskBarriers.empty[taskCursor.index]);
    }
  }
};

// The launch configuration is the same in every step, as a CUDA graph requires. `qkNormRopeAndCache` lets this kernel
// start only after all earlier work has ended, so only what it writes needs `waitForGridDependencies`.
extern "C" __global__ void __launch_bounds__(3 * WARPGROUP_SIZE, 1) pagedAttention(const AttentionParams params) {
  const bool hasM128Tasks = params.workQueues->queues[1].tileCount > 0;
  const unsigned warp = getWarpIndex();
  if (warp < 2) AttentionTeam<false>(params, warp).initializeBarriers(threadIdx.x % 32);
  if (warp == 2) AttentionTeam<true>(params).initializeBarriers(threadIdx.x % 32);
  __syncthreads();
  // The two kinds of team use the same shared memory for their stages.
  if (warp >= CONSUMER_THREAD_COUNT / 32) {
    setRegisterLimit<40>();
    if (hasM128Tasks) AttentionTeam<true>(params).produce(), __syncthreads();
    AttentionTeam<false>(params, warp / 2 % 2).produce();
  } else {
    setRegisterLimit<232>();
    waitForGridDependencies();
    if (hasM128Tasks) AttentionTeam<true>(params).consume(), __syncthreads();
    AttentionTeam<false>(params, warp / 4).consume();
  }
}
