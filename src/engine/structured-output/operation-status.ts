const KINDS = [undefined, 'compile', 'mask', 'validate'] as const;
const [KIND, OWNER_ID, SEQUENCE_NUMBER] = [0, 1, 2];

export type OperationKind = NonNullable<(typeof KINDS)[number]>;

export interface Operation {
  readonly kind: OperationKind;
  /** A `grammarId` for a compilation, and a `sessionId` otherwise. */
  readonly ownerId: number;
  readonly sequenceNumber: number;
}

/** A grammar worker's current operation. It is in shared memory, because a busy worker cannot respond to a message. */
export class OperationStatus {
  readonly memory: SharedArrayBuffer;
  private readonly words: Int32Array;

  constructor(memory = new SharedArrayBuffer(12)) {
    this.memory = memory;
    this.words = new Int32Array(memory);
  }

  begin(kind: OperationKind, ownerId: number): void {
    Atomics.add(this.words, SEQUENCE_NUMBER, 1);
    Atomics.store(this.words, OWNER_ID, ownerId);
    Atomics.store(this.words, KIND, KINDS.indexOf(kind));
  }

  end(): void {
    Atomics.store(this.words, KIND, 0);
  }

  /** Undefined between operations. */
  read(): Operation | undefined {
    const sequenceNumber = Atomics.load(this.words, SEQUENCE_NUMBER);
    const kind = KINDS[Atomics.load(this.words, KIND)];
    const ownerId = Atomics.load(this.words, OWNER_ID);
    const isConsistent = sequenceNumber === Atomics.load(this.words, SEQUENCE_NUMBER);
    return kind && isConsistent ? { kind, ownerId, sequenceNumber } : undefined;
  }
}
