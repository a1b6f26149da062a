/** What Reprise does with a flag of another server. */
export interface ForeignFlag {
  /** Every spelling. A trailing `*` matches any suffix. */
  readonly names: readonly string[];
  readonly takesValue: boolean;
  /** Returns the equivalent arguments of `reprise serve`, which may be none, or undefined to reject the flag. */
  translate(value: string): readonly string[] | undefined;
  /** The accepted values, if only some are. */
  readonly acceptedText?: string;
  /** The equivalent flag, the reason that none is needed, or the nearest alternative. Messages and the manual show it. */
  readonly advice: string;
  readonly isAlwaysRejected?: boolean;
}

const splitNames = (names: string) => names.match(/\S+/g)!;

/** A flag that has another name here, and the same values. */
export function defineRenamedFlag(names: string, flagName: string): ForeignFlag {
  const translate = (value: string) => [flagName, value];
  return { names: splitNames(names), takesValue: true, translate, advice: `The same as ${flagName}` };
}

export function defineRenamedSwitch(names: string, flagName: string): ForeignFlag {
  return {
    names: splitNames(names),
    takesValue: false,
    translate: () => [flagName],
    advice: `The same as ${flagName}`,
  };
}

/** A switch that asks for what Reprise does anyway. */
export function defineRedundantSwitch(names: string, advice: string): ForeignFlag {
  return { names: splitNames(names), takesValue: false, translate: () => [], advice };
}

/** A flag whose `values` ask for what Reprise does anyway. Other values are rejected. */
export function defineRedundantValues(names: string, values: readonly string[], advice: string): ForeignFlag {
  return defineTranslatedFlag(names, values.join(', '), advice, (value) => (values.includes(value) ? [] : undefined));
}

export function defineTranslatedFlag(
  names: string,
  acceptedText: string | undefined,
  advice: string,
  translate: ForeignFlag['translate'],
): ForeignFlag {
  return { names: splitNames(names), takesValue: true, translate, acceptedText, advice };
}

export function defineRejectedFlag(names: string, advice: string): ForeignFlag {
  return { names: splitNames(names), takesValue: false, translate: () => undefined, advice, isAlwaysRejected: true };
}
