import type { Ajv } from 'ajv';
import addStandardFormats from 'ajv-formats';

const raw = String.raw;
const HEX = '[0-9a-fA-F]';
const LEAP_YEAR = raw`(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)`;
const MONTH_DAY = raw`(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)`;
/** Python has no year 0, and neither it nor JavaScript parses a leap second. */
const DATE = raw`(?:(?!0000)\d{4}-${MONTH_DAY}|${LEAP_YEAR}-02-29)`;
const HOUR_MINUTE = raw`(?:[01]\d|2[0-3]):[0-5]\d`;
const LOCAL_TIME = raw`${HOUR_MINUTE}:[0-5]\d(?:\.\d{1,9})?`;
const OFFSET = `(?:Z|[+-]${HOUR_MINUTE})`;
const OCTET = raw`(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`;
const IPV4 = raw`${OCTET}(?:\.${OCTET}){3}`;
const IPV6 = buildIpv6Pattern();
const IPV4_CIDR = raw`${IPV4}/(?:3[0-2]|[12]?\d)`;
const IPV6_CIDR = raw`${IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)`;
const IPV4_NETWORK = buildIpv4NetworkPattern();
const LABEL = '[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?';
const EMAIL_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
const EMAIL_LABEL = '[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?';
const EMAIL = raw`${EMAIL_ATOM}(?:\.${EMAIL_ATOM})*@${EMAIL_LABEL}(?:\.${EMAIL_LABEL})+`;
const buildUriCharPattern = (extra: string) => `(?:[a-zA-Z0-9._~!$&'()*+,;=${extra}-]|%${HEX}{2})`;
const AUTHORITY = raw`//(?:${buildUriCharPattern(':')}*@)?(?:${buildUriCharPattern('')}*|\[${IPV6}\])(?::\d{1,5})?`;
const URI_PATH = `(?:/${buildUriCharPattern(':@/')}*)?`;
const URI_SUFFIX = raw`(?:\?${buildUriCharPattern(':@/?')}*)?(?:#${buildUriCharPattern(':@/?')}*)?`;
const URI = `[a-zA-Z][a-zA-Z0-9+.-]*:(?:${AUTHORITY}${URI_PATH}|/?${buildUriCharPattern(':@')}+${URI_PATH}|/)${URI_SUFFIX}`;
const URI_REFERENCE = `${URI}|(?:${AUTHORITY}${URI_PATH}|/?(?:${buildUriCharPattern('@')}+${URI_PATH})?)${URI_SUFFIX}`;
const TEMPLATE_VARIABLE = raw`\w+(?::[1-9]\d{0,3}|\*)?`;
const JSON_POINTER = '(?:/(?:[^~/]|~[01])*)*';
const BASE64 = '(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?';
const buildUuidPattern = (version: string, variant: string) =>
  `${HEX}{8}-${HEX}{4}-${version}${HEX}{3}-${variant}${HEX}{3}-${HEX}{12}`;

/** The canonical form of each format that ajv-formats validates: a subset of what it accepts. */
const STANDARD_PATTERNS = {
  date: DATE,
  time: LOCAL_TIME + OFFSET,
  'date-time': `${DATE}T${LOCAL_TIME}${OFFSET}`,
  'iso-time': `${LOCAL_TIME}${OFFSET}?`,
  'iso-date-time': `${DATE}T${LOCAL_TIME}${OFFSET}?`,
  duration: raw`P(?:\d+W|(?!$)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?!$)(?:\d+H)?(?:\d+M)?(?:\d+S)?)?)`,
  email: EMAIL,
  hostname: raw`${LABEL}(?:\.${LABEL})*\.?`,
  ipv4: IPV4,
  ipv6: IPV6,
  uuid: buildUuidPattern(HEX, HEX),
  uri: URI,
  'uri-reference': URI_REFERENCE,
  'uri-template': raw`(?:[\w!#$&()*+,./:;=?@[\]~-]|%${HEX}{2}|\{[+#./;?&]?${TEMPLATE_VARIABLE}(?:,${TEMPLATE_VARIABLE})*\})*`,
  url: raw`(?:https?|ftp)://(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}(?::\d{2,5})?(?:/\S*)?`,
  'json-pointer': JSON_POINTER,
  'json-pointer-uri-fragment': `#(?:/(?:(?!~)${buildUriCharPattern(':@')}|~[01])*)*`,
  'relative-json-pointer': raw`(?:0|[1-9]\d*)(?:#|${JSON_POINTER})`,
  byte: BASE64,
};

/** Formats that Pydantic and Zod emit and ajv-formats lacks. */
const EXTRA_PATTERNS = {
  ...Object.fromEntries(
    [1, 2, 3, 4, 5, 6, 7, 8].map((version) => [`uuid${version}`, buildUuidPattern(`${version}`, '[89abAB]')]),
  ),
  ipvanyaddress: `${IPV4}|${IPV6}`,
  ipv4interface: IPV4_CIDR,
  ipv6interface: IPV6_CIDR,
  ipvanyinterface: `${IPV4_CIDR}|${IPV6_CIDR}`,
  ipv4network: IPV4_NETWORK,
  ipv6network: IPV6_CIDR,
  ipvanynetwork: `${IPV4_NETWORK}|${IPV6_CIDR}`,
  'name-email': raw`${EMAIL}|[\p{L}\p{N}_'-]+(?: [\p{L}\p{N}_'-]+)* <${EMAIL}>`,
  'multi-host-uri': raw`[a-zA-Z][a-zA-Z0-9+.-]*://${buildUriCharPattern(':@[\\]')}*${URI_PATH}${URI_SUFFIX}`,
  fraction: raw`-?\d+(?:\.\d+|/[1-9]\d*)?`,
  jwt: raw`[\w-]+\.[\w-]+\.[\w-]*`,
  base64: BASE64,
  base64url: raw`(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?`,
};

/** The strings that the grammar generates for each `format`, as anchored patterns. */
export const FORMAT_PATTERNS: ReadonlyMap<string, string> = new Map(
  Object.entries({ ...STANDARD_PATTERNS, ...EXTRA_PATTERNS }).map(([name, body]) => [name, `^(?:${body})$`]),
);
export const MAX_HOSTNAME_LENGTH = 253;

/** Registers every format that Reprise enforces, so that validation and the grammar agree. */
export function addFormats<Validator extends Pick<Ajv, 'addFormat'>>(ajv: Validator): Validator {
  addStandardFormats(ajv as unknown as Ajv, { mode: 'full', keywords: false });
  for (const name of Object.keys(EXTRA_PATTERNS)) {
    const pattern = new RegExp(FORMAT_PATTERNS.get(name)!, 'u');
    ajv.addFormat(name, (text: string) => pattern.test(text) && !(name.endsWith('network') && hasIpv6HostBits(text)));
  }
  return ajv;
}

/** An address and a prefix length, with every bit after the prefix zero. */
function buildIpv4NetworkPattern(): string {
  const forms = [raw`0\.0\.0\.0/0`];
  for (let prefixLength = 1; prefixLength <= 32; prefixLength++) {
    const octetIndex = (prefixLength - 1) >> 3;
    const step = 2 ** (8 * (octetIndex + 1) - prefixLength);
    const octets = Array.from({ length: 256 / step }, (_, index) => index * step).join('|');
    forms.push(raw`(?:${OCTET}\.){${octetIndex}}(?:${octets})(?:\.0){${3 - octetIndex}}/${prefixLength}`);
  }
  return `(?:${forms.join('|')})`;
}

/** Left to validation, because `::` shifts the groups after it. False for an IPv4 network. */
function hasIpv6HostBits(network: string): boolean {
  const [address, prefixLength] = network.split('/');
  // The URL parser rewrites a trailing IPv4 address as two groups.
  const canonical = URL.parse(`http://[${address}]`)?.hostname.slice(1, -1);
  if (canonical === undefined) return false;
  const [head = '', tail = ''] = canonical
    .split('::')
    .map((groups) => groups.replace(/(\w+):?/g, (_, group: string) => group.padStart(4, '0')));
  return BigInt(`0x${head}${tail.padStart(32 - head.length, '0')}`) % 2n ** BigInt(128 - Number(prefixLength)) !== 0n;
}

/** Eight groups, or at most seven around `::`. An IPv4 address may replace the last two. */
function buildIpv6Pattern(): string {
  const group = `${HEX}{1,4}`;
  const forms = [`(?:${group}:){6}(?:${group}:${group}|${IPV4})`];
  for (let leadingCount = 0; leadingCount <= 7; leadingCount++) {
    const trailingCount = 7 - leadingCount;
    const tails = [''];
    if (trailingCount >= 1) tails.push(`(?:${group}:){0,${trailingCount - 1}}${group}`);
    if (trailingCount >= 2) tails.push(`(?:${group}:){0,${trailingCount - 2}}${IPV4}`);
    forms.push(`${Array(leadingCount).fill(group).join(':')}::(?:${tails.join('|')})`);
  }
  return `(?:${forms.join('|')})`;
}
