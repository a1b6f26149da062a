import type { DataType } from './data-types.ts';
import { type Attribute, encodeModel, type Node, type ValueInfo } from './encode-model.ts';

/**
 * A graph input that is bound once. Weights are inputs rather than initializers, so that each is read directly into its
 * final memory and ONNX Runtime does not copy it.
 */
export interface Constant extends ValueInfo {
  readonly shape: readonly number[];
  /** Whether it stays in host memory on CUDA, where kernels read it over the bus. */
  readonly isHostResident?: boolean;
  /** Fills `target`, which is zeroed and aligned for any element type. */
  write(target: Uint8Array): void;
}

/** The parts of a model that both the decoder graph and the draft graph run. */
type SharedConstantsKey = 'embeddings' | 'lmHead' | 'headInput';

export interface NodeOptions {
  readonly domain?: string;
  readonly attributes?: Readonly<Record<string, Attribute>>;
  readonly outputs?: readonly string[];
  /** The number of outputs to name, if `outputs` is absent. */
  readonly outputCount?: number;
}

/** An ONNX graph under construction. Values are passed around by name. */
export class Graph {
  readonly constants: Constant[] = [];
  private readonly inputs = new Map<string, ValueInfo>();
  private readonly outputs: ValueInfo[] = [];
  private readonly nodes: Node[] = [];
  private readonly parent: Graph | undefined;
  /** Keeps generated names distinct from the parent's. */
  private readonly namePrefix: string;
  private readonly sharedConstants = new Map<SharedConstantsKey, readonly Constant[]>();
  /** The parent's constants that `addConstant` may still return. */
  private reusableConstants: Constant[] = [];

  /** A node may read an input of `parent`, which is complete. The caller binds both to the same memory. */
  constructor(parent?: Graph) {
    this.parent = parent;
    this.namePrefix = parent ? 'child.' : '';
  }

  hasInput(name: string): boolean {
    return this.inputs.has(name);
  }

  addInput(value: ValueInfo): string {
    this.inputs.set(value.name, value);
    return value.name;
  }

  addOutput(value: ValueInfo): string {
    this.outputs.push(value);
    return value.name;
  }

  addConstant(
    type: DataType,
    shape: readonly number[],
    write: Constant['write'],
    options?: Pick<Constant, 'isHostResident'>,
  ): string {
    const index = this.reusableConstants.findIndex((other) => other.type === type && `${other.shape}` === `${shape}`);
    if (index >= 0) return this.reusableConstants.splice(index, 1)[0]!.name;
    const constant = { name: `${this.namePrefix}constant.${this.constants.length}`, type, shape, write, ...options };
    this.constants.push(constant);
    return this.addInput(constant);
  }

  /**
   * Calls `addNodes`, which reuses the constants that the parent added under the same `key`. They are matched in order,
   * by type and shape, so both graphs must add the same weights.
   */
  shareConstants<Result>(key: SharedConstantsKey, addNodes: () => Result): Result {
    const firstIndex = this.constants.length;
    this.reusableConstants = [...(this.parent?.sharedConstants.get(key) ?? [])];
    const result = addNodes();
    this.reusableConstants = [];
    this.sharedConstants.set(key, this.constants.slice(firstIndex));
    return result;
  }

  /** Replaces the placeholder `name` with `input` in the nodes that have been added. */
  resolveForwardReference(name: string, input: string): void {
    for (const [index, node] of this.nodes.entries())
      this.nodes[index] = { ...node, inputs: node.inputs.map((value) => (value === name ? input : value)) };
  }

  /** Returns the node's first output. */
  addNode(operator: string, inputs: readonly (string | undefined)[], options: NodeOptions = {}): string {
    const { domain = '', attributes = {}, outputCount = 1 } = options;
    const baseName = `${this.namePrefix}value.${this.nodes.length}`;
    const outputs =
      options.outputs ?? Array.from({ length: outputCount }, (_, i) => (i ? `${baseName}.${i}` : baseName));
    const usedInputs = inputs.slice(0, inputs.findLastIndex((input) => input !== undefined) + 1);
    for (const name of usedInputs) {
      const parentInput = name && !this.inputs.has(name) && this.parent?.inputs.get(name);
      if (parentInput) this.addInput(parentInput);
    }
    this.nodes.push({ operator, domain, attributes, outputs, inputs: usedInputs.map((input) => input ?? '') });
    return outputs[0]!;
  }

  /**
   * Removes and returns the last node if it matches `operator` and `output`, so that a fused node can replace it. A
   * node that reads a constant stays, because it may broadcast it.
   */
  popNode(operator: string, output: string): Node | undefined {
    const last = this.nodes.at(-1);
    if (last?.operator !== operator || last.outputs[0] !== output) return undefined;
    return last.inputs.some((input) => this.hasInput(input)) ? undefined : this.nodes.pop();
  }

  /** The nodes that `value` is computed from, in the order in which they were added. */
  listDependencies(value: string): Node[] {
    const required = new Set([value]);
    const dependencies: Node[] = [];
    for (const node of this.nodes.toReversed()) {
      if (!node.outputs.some((output) => output && required.has(output))) continue;
      for (const input of node.inputs) required.add(input);
      dependencies.push(node);
    }
    return dependencies.reverse();
  }

  /** The operators that ONNX Runtime implements, as opposed to those in a custom domain. */
  listStandardOperators(): string[] {
    return this.nodes.filter(({ domain }) => domain === '').map(({ operator }) => operator);
  }

  encode(): Uint8Array {
    return encodeModel({ inputs: [...this.inputs.values()], outputs: this.outputs, nodes: this.nodes });
  }
}
