import { RequestError } from '../../../common/errors.ts';
import { compileTextFormatDfa } from '../cfg/compile-text-format.ts';
import type { SerializedSchema, TextFormat } from '../grammar-source.ts';
import type { Dfa } from '../regex/dfa.ts';
import { PatternCompiler } from '../regex/pattern-compiler.ts';
import { type IntegerTexts, parseSchema } from '../schema/parse-schema.ts';
import { runAtPath, SchemaError } from '../schema/schema-error.ts';
import { SchemaGraph } from '../schema/schema-graph.ts';
import { SchemaReader } from '../schema/schema-reader.ts';
import {
  ANY_STRING,
  NO_NODE,
  NO_VALUE,
  restrictToImpliedTypes,
  restrictTypes,
  type SchemaNode,
  type ValueSet,
} from '../schema/value-set.ts';
import { MAX_COMPILE_UNITS, WorkBudget } from '../work-budget.ts';
import { ArrayPlan } from './array-plan.ts';
import { NumberPlan } from './number-plan.ts';
import { ObjectPlan } from './object-plan.ts';
import { StringPlan } from './string-plan.ts';
import { type Domain, ValueCounter, ValuePlan } from './value-plan.ts';

const ANY_OBJECT_SCHEMA = { text: '{"type":"object"}', field: '', strict: true };

/** Plans the schemas of one request. */
export class SchemaPlanner {
  private readonly tenant: string;
  /** One for the request's strict schemas, and one for its other schemas. */
  private readonly contexts: readonly { budget: WorkBudget; patterns: PatternCompiler }[];
  private readonly inputFormatBudget = new WorkBudget(MAX_COMPILE_UNITS);

  constructor(tenant: string) {
    this.tenant = tenant;
    this.contexts = [false, true].map(() => {
      const budget = new WorkBudget(MAX_COMPILE_UNITS);
      return { budget, patterns: new PatternCompiler(budget, tenant) };
    });
  }

  /** Throws a RequestError if the schema is malformed, unsatisfiable or too complex. */
  planValue(source: SerializedSchema): ValuePlan {
    return this.plan(source, (set) => set);
  }

  /** Like `planValue`, but a schema that is not strict and cannot be used allows any object. */
  planArguments(source: SerializedSchema & { inputFormat?: TextFormat }, { sortsKeys = false } = {}): ValuePlan {
    const dfa = source.inputFormat && compileTextFormatDfa(source.inputFormat, this.tenant, this.inputFormatBudget);
    function restrictRoot(set: ValueSet, graph: SchemaGraph): ValueSet {
      const objectSet = set.objects.length > 0 ? restrictTypes(set, ['object']) : set;
      return dfa ? restrictProperties(objectSet, dfa, graph) : objectSet;
    }
    try {
      return this.plan(source, restrictRoot, sortsKeys);
    } catch (error) {
      if (source.strict || !(error instanceof RequestError)) throw error;
      return new SchemaPlanner(this.tenant).planValue(ANY_OBJECT_SCHEMA);
    }
  }

  private plan(
    { text, field, strict }: SerializedSchema,
    restrictRoot: (set: ValueSet, graph: SchemaGraph) => ValueSet,
    sortsKeys = false,
  ): ValuePlan {
    const { budget, patterns } = this.contexts[strict ? 1 : 0]!;
    try {
      return runAtPath('#', () => {
        const graph = new SchemaGraph(budget);
        const { document, integerTexts } = parseSchema(text);
        const { root } = new SchemaReader(document, strict, graph, patterns);
        const node = graph.createNode({ path: '#', computeSet: () => restrictRoot(graph.expand(root), graph) });
        const preferred = buildPlans(node, graph, integerTexts, restrictToImpliedTypes, sortsKeys);
        const plan = preferred.isProvenSatisfiable
          ? preferred
          : buildPlans(node, graph, integerTexts, (set) => set, sortsKeys);
        if (plan.isProvenSatisfiable) return plan;
        throw new SchemaError(findUnsatisfiablePath(plan), 'is unsatisfiable: no JSON value meets all of its keywords');
      });
    } catch (error) {
      if (!(error instanceof SchemaError)) throw error;
      throw new RequestError('invalid_request', `In '${field}', ${error.message}.`, field);
    }
  }
}

/** Makes each named property of the objects in `set` a string that `dfa` accepts. */
function restrictProperties(set: ValueSet, dfa: Dfa, graph: SchemaGraph): ValueSet {
  const node = graph.createNode({ path: '#', computeSet: () => ({ ...NO_VALUE, strings: [{ ...ANY_STRING, dfa }] }) });
  const objects = set.objects.map((spec) => ({
    ...spec,
    properties: new Map(spec.properties.keys().map((name) => [name, node])),
  }));
  return { ...set, objects };
}

/** Plans every node that `root` can reach, and then removes what no finite value satisfies. */
function buildPlans(
  root: SchemaNode,
  graph: SchemaGraph,
  integerTexts: IntegerTexts,
  restrict: (set: ValueSet) => ValueSet,
  sortsKeys: boolean,
): ValuePlan {
  const { budget } = graph;
  const plans = new Map<SchemaNode, ValuePlan>();
  const getPlan = (node: SchemaNode) =>
    plans.getOrInsertComputed(node, () => new ValuePlan(node === NO_NODE ? '' : node.path, integerTexts));
  const domains = new Map<object, Domain>();
  const planSpecs = <Spec extends object>(specs: readonly Spec[], create: (spec: Spec) => Domain) =>
    specs.map((spec) => domains.getOrInsertComputed(spec, () => create(spec)));
  getPlan(root);
  for (const [node, plan] of plans) {
    runAtPath(node.path, () => {
      const set = restrict(graph.expand(node));
      plan.literals = set.literals;
      plan.domains = [
        ...planSpecs(set.numbers, (spec) => new NumberPlan(spec, budget)),
        ...planSpecs(set.strings, (spec) => new StringPlan(spec, budget)),
        ...planSpecs(set.arrays, (spec) => new ArrayPlan(spec, graph, getPlan)),
        ...planSpecs(set.objects, (spec) => new ObjectPlan(spec, graph, getPlan, sortsKeys)),
      ];
      budget.consume(20 + 4 * plan.domains.length);
    });
  }
  proveSatisfiable([...plans.values()].reverse(), budget);
  const counter = new ValueCounter();
  const satisfiable = new Set(domains.values().filter((domain) => domain.isSatisfiable(counter)));
  if (getPlan(root).isProvenSatisfiable) {
    for (const plan of plans.values()) plan.domains = plan.domains.filter((domain) => satisfiable.has(domain));
  }
  return getPlan(root);
}

/** A least fixed point, so that a schema that must contain itself is unsatisfiable. */
function proveSatisfiable(plans: readonly ValuePlan[], budget: WorkBudget): void {
  for (let pending = plans, previousCount = -1; pending.length !== previousCount;) {
    previousCount = pending.length;
    const counter = new ValueCounter();
    for (const plan of pending) {
      budget.consume(10 + 10 * plan.domains.length);
      plan.isProvenSatisfiable = plan.isSatisfiable(counter);
    }
    pending = pending.filter((plan) => !plan.isProvenSatisfiable);
  }
}

/** Descends through mandatory properties and items to the innermost cause. */
function findUnsatisfiablePath(root: ValuePlan): string {
  const chain = new Set([root]);
  for (const { domains } of chain) {
    const [domain] = domains;
    const isContainer = domain instanceof ObjectPlan || domain instanceof ArrayPlan;
    const unsatisfiableMember = isContainer && domains.length === 1 ? domain.findUnsatisfiableMember() : undefined;
    if (unsatisfiableMember?.path) chain.add(unsatisfiableMember);
  }
  return [...chain].at(-1)!.path;
}
