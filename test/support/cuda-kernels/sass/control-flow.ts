// A kernel's control-flow graph, and the reaching definitions of its registers.

/** ptxas also encodes some long jumps as a CALL of a local label. */
const isJump = ({ opcode, targetLabel }) => opcode === 'BRA' || (opcode === 'CALL' && targetLabel?.startsWith('.L'));

/** Maps each instruction to those that can run next. A subroutine call continues after the CALL. */
function linkInstructions({ instructions, labels }) {
  return new Map(
    instructions.map((instruction, index) => {
      const { opcode, guard, operands, targetLabel, text } = instruction;
      const isIndirect = /^(BRX|JM[PX])/.test(opcode) || (opcode === 'CALL' && !labels.has(targetLabel));
      if (isIndirect) throw new Error(`Cannot determine the target of ${text}`);
      const targets = isJump(instruction) ? [labels.get(targetLabel)] : [];
      // An operand before a jump's target is a second condition.
      const isUnconditional = isJump(instruction) ? operands.length === 1 : opcode === 'EXIT' || opcode === 'RET';
      if (guard || !isUnconditional) targets.push(index + 1);
      return [instruction, targets.flatMap((target) => instructions[target] ?? [])];
    }),
  );
}

export class ControlFlowGraph {
  /** The basic blocks that the kernel's entry reaches, each `{ instructions, predecessors, definitions }`. */
  blocks = [];
  #successors;
  /** Each instruction's `{ block, index }`. */
  #locations = new Map();

  constructor(code) {
    this.#successors = linkInstructions(code);
    const reachable = this.#findReachable(code.instructions[0]);
    this.instructions = code.instructions.filter((instruction) => reachable.has(instruction));
    this.#splitBlocks();
    for (const instruction of this.instructions) {
      const isCall = instruction.opcode === 'CALL' && !isJump(instruction);
      const writers = isCall
        ? this.#findReachable(code.instructions[code.labels.get(instruction.targetLabel)])
        : [instruction];
      const { block, index } = this.#locations.get(instruction);
      for (const writer of writers) {
        for (const register of writer.writtenRegisters) {
          // A predicated write, or one in a subroutine, may leave the earlier value.
          block.definitions.getOrInsert(register, []).push({ writer, index, kills: !isCall && !writer.guard });
        }
      }
    }
  }

  getSuccessors(instruction) {
    return this.#successors.get(instruction);
  }

  /** The instructions whose write to `register` can be what `reader` reads. `undefined` stands for no write at all. */
  getReachingDefinitions(reader, register) {
    const writers = new Set();
    const visitedBlocks = new Set();
    const searchBlock = (block, endIndex) => {
      for (const { writer, index, kills } of block.definitions.get(register)?.toReversed() ?? []) {
        if (index >= endIndex) continue;
        writers.add(writer);
        if (kills) return;
      }
      if (block === this.blocks[0]) writers.add(undefined);
      for (const predecessor of block.predecessors) {
        if (visitedBlocks.has(predecessor)) continue;
        visitedBlocks.add(predecessor);
        searchBlock(predecessor, Number.POSITIVE_INFINITY);
      }
    };
    // A subroutine's instruction has no location: its sources are unknown.
    const location = this.#locations.get(reader);
    if (location) searchBlock(location.block, location.index);
    return location ? [...writers] : [undefined];
  }

  #findReachable(entry) {
    const reachable = new Set([entry]);
    for (const instruction of reachable) for (const next of this.getSuccessors(instruction)) reachable.add(next);
    return reachable;
  }

  #splitBlocks() {
    const leaders = new Set([this.instructions[0]]);
    for (const [index, instruction] of this.instructions.entries()) {
      const successors = this.getSuccessors(instruction);
      const following = this.instructions[index + 1];
      if (successors.length === 1 && successors[0] === following) continue;
      for (const leader of [following, ...successors]) leaders.add(leader);
    }
    for (const instruction of this.instructions) {
      if (leaders.has(instruction)) this.blocks.push({ instructions: [], predecessors: [], definitions: new Map() });
      const block = this.blocks.at(-1);
      this.#locations.set(instruction, { block, index: block.instructions.push(instruction) - 1 });
    }
    for (const block of this.blocks) {
      for (const next of this.getSuccessors(block.instructions.at(-1))) {
        this.#locations.get(next).block.predecessors.push(block);
      }
    }
  }
}
