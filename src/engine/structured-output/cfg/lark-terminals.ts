const EXPONENT = String.raw`[eE][+-]?\d+`;
const DECIMAL = String.raw`(?:\d+\.\d*|\.\d+)`;
const FLOAT = String.raw`(?:\d+${EXPONENT}|${DECIMAL}(?:${EXPONENT})?)`;
const NUMBER = String.raw`(?:${FLOAT}|\d+)`;

/** The pattern of each terminal that a Lark grammar can import from `common`. */
export const COMMON_TERMINALS = new Map(
  Object.entries({
    DIGIT: '[0-9]',
    HEXDIGIT: '[0-9A-Fa-f]',
    INT: '[0-9]+',
    SIGNED_INT: '[+-]?[0-9]+',
    DECIMAL,
    FLOAT,
    SIGNED_FLOAT: `[+-]?${FLOAT}`,
    NUMBER,
    SIGNED_NUMBER: `[+-]?${NUMBER}`,
    ESCAPED_STRING: String.raw`"(?:[^"\\\n]|\\.)*"`,
    LCASE_LETTER: '[a-z]',
    UCASE_LETTER: '[A-Z]',
    LETTER: '[A-Za-z]',
    WORD: '[A-Za-z]+',
    CNAME: String.raw`[A-Za-z_]\w*`,
    WS_INLINE: String.raw`[ \t]+`,
    WS: String.raw`[ \t\n\f\r]+`,
    CR: String.raw`\r`,
    LF: String.raw`\n`,
    NEWLINE: String.raw`(?:\r?\n)+`,
    SH_COMMENT: '#.*',
    CPP_COMMENT: '//.*',
    C_COMMENT: String.raw`/\*(?:[^*]|\*+[^*/])*\*+/`,
    SQL_COMMENT: '--.*',
  }),
);
