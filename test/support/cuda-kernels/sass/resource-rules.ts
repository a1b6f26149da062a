// Local memory and occupancy.

// The same from Ampere to Blackwell: a multiprocessor has four register files, and a warp lives in one.
const REGISTER_FILE_COUNT = 4;
const REGISTERS_PER_FILE = 16_384;
const REGISTER_GRANULARITY = 8;
const WARP_SIZE = 32;
/** `setRegisterLimit` in native/cuda/primitives.cuh assumes this count at launch. */
const REALLOCATED_REGISTER_COUNT = 168;

export function* checkSpills({ frameBytes, instructions }) {
  const accessCount = instructions.filter(({ opcode }) => opcode === 'LDL' || opcode === 'STL').length;
  if (frameBytes > 0 || accessCount > 0) {
    yield { rule: 'spill', message: `${frameBytes}-byte stack frame, ${accessCount} LDL and STL instructions` };
  }
}

export function* checkOccupancy({ registerCount }, { threadsPerBlock, residentBlocks }) {
  const registersPerWarp = Math.ceil(registerCount / REGISTER_GRANULARITY) * REGISTER_GRANULARITY * WARP_SIZE;
  const warpCount = REGISTER_FILE_COUNT * Math.floor(REGISTERS_PER_FILE / registersPerWarp);
  const blockCount = Math.floor(warpCount / Math.ceil(threadsPerBlock / WARP_SIZE));
  if (blockCount < residentBlocks) {
    const message = `${registerCount} registers fit ${blockCount} blocks of ${threadsPerBlock} threads, expected ${residentBlocks}`;
    yield { rule: 'occupancy', message };
  }
}

/** `setmaxnreg` blocks until the thread block's own pool has the registers, so a smaller pool deadlocks. */
export function* checkRegisterPool({ registerCount, instructions }) {
  if (registerCount < REALLOCATED_REGISTER_COUNT && instructions.some(({ opcode }) => opcode === 'USETMAXREG')) {
    const message = `${registerCount} registers at launch, expected ${REALLOCATED_REGISTER_COUNT}`;
    yield { rule: 'register-pool', message };
  }
}
