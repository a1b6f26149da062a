import { type Checkpoint, findLastCheckpoint } from '../checkpoints/checkpoint.ts';
import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';
import type { TrackedPrefix } from '../tracked-prefix.ts';

interface Reservation {
  readonly node: RadixNode;
  readonly length: number;
  readonly checkpoint: Checkpoint | undefined;
}

/**
 * The cached prefixes of waiting requests, which are evicted only if nothing else can be. Unlike a pin, a reservation
 * takes no page from the available ones. Eviction trims leaves, so only the last node of a prefix needs a record.
 */
export class PrefixReservations {
  private readonly tree: RadixTree;
  private readonly reservations = new Map<TrackedPrefix, Reservation>();
  private readonly reservationsByTarget = new Map<RadixNode | Checkpoint, Set<Reservation>>();
  /** The reserved leaves that were removed from the eviction policy, in the order in which it selected them. */
  readonly deferredLeaves: RadixNode[] = [];

  constructor(tree: RadixTree) {
    this.tree = tree;
  }

  /** Reserves `prefix` as of its last update, and replaces its previous reservation. */
  reserve(prefix: TrackedPrefix): void {
    const { node, length } = prefix;
    const previous = this.reservations.get(prefix);
    if (previous?.node === node && previous.length === length) return;
    this.release(prefix);
    if (length === 0) return;
    const reservation = { node, length, checkpoint: this.tree.checkpoints && findLastCheckpoint(node, length) };
    this.reservations.set(prefix, reservation);
    for (const target of [node, reservation.checkpoint]) {
      if (!target) continue;
      this.reservationsByTarget.set(target, (this.reservationsByTarget.get(target) ?? new Set()).add(reservation));
    }
  }

  /** Has no effect if `prefix` is not reserved. */
  release(prefix: TrackedPrefix): void {
    const reservation = this.reservations.get(prefix);
    if (!reservation) return;
    this.reservations.delete(prefix);
    const { node, checkpoint } = reservation;
    for (const target of [node, checkpoint]) {
      const reservations = target && this.reservationsByTarget.get(target);
      if (reservations?.delete(reservation) && reservations.size === 0) this.reservationsByTarget.delete(target!);
    }
    const index = this.deferredLeaves.indexOf(node);
    if (index < 0) return;
    this.deferredLeaves.splice(index, 1);
    if (!node.children && this.tree.hasNode(node)) this.tree.policy.markEvictable(node);
  }

  hasCheckpoint(checkpoint: Checkpoint): boolean {
    return this.reservationsByTarget.has(checkpoint);
  }

  /** Whether the last page of `leaf` has reserved tokens. */
  hasLastPage(leaf: RadixNode): boolean {
    const reservations = this.reservationsByTarget.get(leaf);
    if (!reservations) return false;
    const pageStart = leaf.end - 1 - ((leaf.end - 1) % this.tree.pageSize);
    return reservations.values().some(({ length }) => length > pageStart);
  }

  deferLeaf(leaf: RadixNode): void {
    if (!this.deferredLeaves.includes(leaf)) this.deferredLeaves.push(leaf);
  }
}
