import type { OpenMessage, OutputDocument, ValidateMessage, Violation } from './grammar-protocol.ts';
import { MaskChannel } from './mask-channel.ts';

/** Worker time that a session may use for each decode step without counting as slow. */
const BUDGET_MS_PER_TOKEN = 5;

interface PendingValidation extends PromiseWithResolvers<Violation | undefined> {
  readonly message: ValidateMessage;
}

/** One prompt's use of a grammar, with all the state that is needed to migrate it to another worker. */
export class GrammarSession {
  readonly tenant: string;
  readonly message: OpenMessage;
  readonly channels: readonly MaskChannel[];
  readonly opening = Promise.withResolvers<void>();
  readonly validations = new Map<number, PendingValidation>();
  isOpen = false;
  /** Set once its client no longer uses the channels. */
  isReleased = false;
  /** Set once it is closed. */
  error: unknown;
  private nextValidationId = 0;
  private excessMs = 0;
  private creditedTokenCount = 0;

  constructor(message: OpenMessage) {
    this.tenant = message.tenant;
    this.message = message;
    this.channels = message.channels.map((memory) => new MaskChannel(memory));
  }

  markOpen(): void {
    this.isOpen = true;
    this.excessMs = 0;
    this.opening.resolve();
  }

  /**
   * A leaky bucket: adds `busyMs` of worker time, drains `BUDGET_MS_PER_TOKEN` for each sampled token, and returns the
   * level.
   */
  updateExcessMs(busyMs = 0): number {
    if (this.excessMs === 0 && busyMs === 0) return 0;
    const tokenCount = Math.max(...this.channels.map((channel) => channel.tokenCount));
    const budgetMs = (tokenCount - this.creditedTokenCount) * BUDGET_MS_PER_TOKEN;
    this.creditedTokenCount = tokenCount;
    this.excessMs = Math.max(0, this.excessMs - budgetMs) + busyMs;
    return this.excessMs;
  }

  addValidation(documents: readonly OutputDocument[]): PendingValidation {
    const { sessionId } = this.message;
    const message = { kind: 'validate', sessionId, validationId: this.nextValidationId++, documents } as const;
    const validation = { message, ...Promise.withResolvers<Violation | undefined>() };
    this.validations.set(message.validationId, validation);
    return validation;
  }

  resolveValidation(validationId: number, violation: Violation | undefined): void {
    this.validations.get(validationId)?.resolve(violation);
    this.validations.delete(validationId);
  }

  /** Rejects `opening` and the pending validations with `error`. */
  close(error: unknown): void {
    this.error ??= error;
    for (const channel of this.channels) channel.close();
    this.opening.reject(error);
    for (const { reject } of this.validations.values()) reject(error);
    this.validations.clear();
  }
}
