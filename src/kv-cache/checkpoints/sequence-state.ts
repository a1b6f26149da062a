import type { RecurrentStateTable } from '../../common/cache-groups.ts';
import type { BlockAllocator } from './block-allocator.ts';
import type { StateBlock } from './checkpoint.ts';
import type { CheckpointPlan } from './checkpoint-plan.ts';

interface StateOutput {
  readonly position: number;
  readonly block: StateBlock;
}

/**
 * The recurrent state of one running sequence. A step reads `current` and writes `outputs`. A state that a checkpoint
 * or another sequence shares is never overwritten, so resuming, checkpointing and rolling back copy nothing.
 *
 * An overlapped step reads one of `outputs` and never overwrites it, because the sequence may turn out to end there. It
 * writes to `current` instead, so such steps alternate between two blocks.
 */
export class SequenceState {
  private readonly allocator: BlockAllocator;
  private readonly pagesPerState: number;
  /** The state after the committed tokens. Undefined at position 0. */
  private current: StateBlock | undefined;
  private position: number;
  /** Never overwritten, even if its checkpoint is evicted, because a lease may need a checkpoint at its position. */
  private readonly initial: StateBlock | undefined;
  /** Reserved for the next step's final state, while `current` cannot be overwritten. */
  private reserved: StateBlock | undefined;
  /** Each holds a reference until `finishStep`. */
  private outputs: StateOutput[] = [];
  /** Those of a step that was prepared while the step of `outputs` was unfinished. */
  private nextOutputs: StateOutput[] = [];
  /** The state that the last prepared step reads. */
  private input: StateBlock | undefined;

  constructor(allocator: BlockAllocator, pagesPerState: number, position: number, initial: StateBlock | undefined) {
    this.allocator = allocator;
    this.pagesPerState = pagesPerState;
    this.position = position;
    this.initial = initial;
    this.current = initial && allocator.store.retain(initial);
  }

  /** The pages that `reserve` allocates. */
  get missingPageCount(): number {
    const { current } = this;
    const isWritable = current?.refCount === 1 && current.checkpointCount === 0 && current !== this.initial;
    return isWritable || this.reserved ? 0 : this.pagesPerState;
  }

  reserve(): void {
    if (this.missingPageCount > 0) this.reserved = this.tryAllocate();
  }

  /**
   * Allocates the outputs of a step from `start` to `end`: one for each checkpoint in `plan`, and one for each position from
   * `minCommitLength` on. If pages are missing, an optional checkpoint is skipped, and otherwise the step is shortened.
   * Returns its end.
   */
  prepareStep(start: number, end: number, minCommitLength: number, plan: CheckpointPlan | undefined): number {
    const isOverlapped = this.outputs.length > 0;
    if (minCommitLength <= start && !isOverlapped) {
      this.reserved ??= this.tryAllocate();
      if (!this.reserved) return start;
    }
    this.input = this.getBlock(start);
    const outputs = isOverlapped ? this.nextOutputs : this.outputs;
    const finalBlock = this.reserved ?? this.allocator.store.retain(this.current!);
    this.reserved = undefined;

    const checkpointPositions = plan?.listPositions(end) ?? [];
    const positions = new Set(checkpointPositions);
    for (let position = minCommitLength; position < end; position++) positions.add(position);
    let finalPosition = end;
    for (const position of [...positions].sort((first, second) => first - second)) {
      if (position <= start || position >= end) continue;
      const block = this.tryAllocate();
      if (block) {
        outputs.push({ position, block });
      } else if (position >= minCommitLength || plan!.leasePositions.includes(position)) {
        finalPosition = position;
        break;
      } else {
        plan!.skip(position);
      }
    }
    outputs.push({ position: finalPosition, block: finalBlock });
    if (checkpointPositions.includes(finalPosition)) {
      // The checkpoint takes over the final state, so the next step needs another block.
      this.reserved = this.tryAllocate();
      if (!this.reserved && !plan!.leasePositions.includes(finalPosition)) plan!.skip(finalPosition);
    }
    return finalPosition;
  }

  /** The block into which a later state is loaded. The load can be abandoned. Undefined if too few pages are available. */
  prepareLoad(): StateBlock | undefined {
    this.reserved ??= this.tryAllocate();
    return this.reserved;
  }

  /** The table of the last prepared step. */
  toTable(): RecurrentStateTable {
    const stepOutputs = this.nextOutputs.length > 0 ? this.nextOutputs : this.outputs;
    const outputs = stepOutputs.map(({ position, block }) => ({ position, pages: block.pages }));
    return { initialPages: this.input?.pages, outputs };
  }

  /** The state after `position` tokens. Undefined if there is none, or if an uncommitted step has overwritten it. */
  getBlock(position: number): StateBlock | undefined {
    const { current, outputs, nextOutputs } = this;
    const output = outputs.find((other) => other.position === position);
    if (output) return output.block;
    const isOverwritten = outputs.at(-1)?.block === current || nextOutputs.at(-1)?.block === current;
    return position === this.position && !isOverwritten ? current : undefined;
  }

  commit(position: number): void {
    const { store } = this.allocator;
    const block = this.getBlock(position);
    if (!block) throw new Error(`Cannot commit a recurrent state that was not written: position=${position}`);
    store.retain(block);
    if (this.current) store.release(this.current);
    this.current = block;
    this.position = position;
  }

  finishStep(): void {
    for (const { block } of this.outputs) this.allocator.store.release(block);
    this.outputs = this.nextOutputs;
    this.nextOutputs = [];
  }

  free(): void {
    while (this.outputs.length > 0) this.finishStep();
    for (const block of [this.current, this.reserved]) if (block) this.allocator.store.release(block);
  }

  private tryAllocate(): StateBlock | undefined {
    return this.allocator.tryAllocate(this.pagesPerState);
  }
}
