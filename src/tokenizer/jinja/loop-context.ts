import { areEqual } from './comparison.ts';
import { type Arguments, Callable, PythonObject, type Value } from './values.ts';

/** The `loop` variable. It reads ahead only on demand, because the loop's body can change what its `if` selects. */
export class LoopContext extends PythonObject {
  readonly typeName = 'LoopContext';
  private readonly iterator: Iterator<Value>;
  private readonly depth: number;
  private readonly recurse: ((items: Value) => string) | undefined;
  private readonly items: Value[] = [];
  private index = -1;
  private lastChangedValues: readonly Value[] | undefined;

  constructor(items: Iterable<Value>, depth: number, recurse?: (items: Value) => string) {
    super();
    this.iterator = items[Symbol.iterator]();
    this.depth = depth;
    this.recurse = recurse;
  }

  /** The next item, or JavaScript's `undefined` after the last. */
  advance(): Value | undefined {
    const item = this.readItem(this.index + 1);
    if (item !== undefined) this.index++;
    return item;
  }

  override getAttribute(name: string): Value | undefined {
    const { index } = this;
    switch (name) {
      case 'index':
        return BigInt(index + 1);
      case 'index0':
        return BigInt(index);
      case 'first':
        return index === 0;
      case 'last':
        return this.readItem(index + 1) === undefined;
      case 'length':
        return BigInt(this.countItems());
      case 'revindex':
        return BigInt(this.countItems() - index);
      case 'revindex0':
        return BigInt(this.countItems() - index - 1);
      case 'previtem':
        return this.items[index - 1];
      case 'nextitem':
        return this.readItem(index + 1);
      case 'depth':
        return BigInt(this.depth + 1);
      case 'depth0':
        return BigInt(this.depth);
      case 'cycle':
        return new Callable(({ positional }) => {
          if (positional.length === 0) throw new TypeError('loop.cycle requires at least 1 argument');
          return positional[this.index % positional.length]!;
        });
      case 'changed':
        return new Callable(({ positional }) => {
          const hasChanged = !this.lastChangedValues || !areEqual(this.lastChangedValues, positional);
          this.lastChangedValues = positional;
          return hasChanged;
        });
      default:
        return undefined;
    }
  }

  override call({ positional }: Arguments): Value {
    if (!this.recurse || positional.length !== 1)
      throw new TypeError('loop() requires a recursive loop and 1 argument');
    return this.recurse(positional[0]!);
  }

  private readItem(index: number): Value | undefined {
    while (this.items.length <= index) {
      const { done, value } = this.iterator.next();
      if (done) break;
      this.items.push(value);
    }
    return this.items[index];
  }

  private countItems(): number {
    this.readItem(Infinity);
    return this.items.length;
  }
}
