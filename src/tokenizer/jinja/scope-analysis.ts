import { type Block, createBlock, type Expression, type Statement, type Target } from './ast.ts';

type AstNode = Block | Statement | Expression | Target;

/**
 * Fills in `localNames` and `loadedNames` of `block` and its nested blocks. In Jinja, a variable whose first use in a
 * block is an unconditional assignment hides the context's variable from the start of that block, unless an enclosing
 * block uses the name too. A loop or macro that runs before the assignment therefore reads it as undefined.
 */
export function analyzeScopes(block: Block, outerNames: ReadonlySet<string> = new Set()): void {
  const usedNames = new Set(outerNames);
  const nestedBlocks: Block[] = [];

  function visit(child: unknown, isConditional: boolean): void {
    if (typeof child !== 'object' || child === null) return;
    const node = child as AstNode;
    switch (node.kind) {
      case 'block':
        nestedBlocks.push(node);
        break;
      case 'name':
        block.loadedNames.add(node.name);
        usedNames.add(node.name);
        break;
      case 'variable':
        if (!isConditional && !usedNames.has(node.name)) block.localNames.add(node.name);
        usedNames.add(node.name);
        break;
      case 'for':
        // The target and the test belong to the loop's scope.
        visit([node.iterable, node.body, node.elseBody], isConditional);
        if (node.test) nestedBlocks.push(createBlock([{ kind: 'print', value: node.test }]));
        break;
      default:
        for (const field of Object.values(node)) visit(field, isConditional || node.kind === 'if');
    }
  }

  visit([block.parameters, block.defaults], true);
  visit(block.statements, false);
  for (const nested of nestedBlocks) {
    analyzeScopes(nested, usedNames);
    for (const name of nested.loadedNames) block.loadedNames.add(name);
  }
}
