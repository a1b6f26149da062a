import { readTextOrEmpty } from '../../common/optional-file.ts';

type IniSections = Partial<Record<string, Record<string, string | undefined>>>;

/** The syntax of Python's configparser, with keys normalized as pip does. INI libraries differ on comments and indents. */
export function readIniFile(path: string): IniSections {
  const text = readTextOrEmpty(path);
  const sections = new Map<string, Record<string, string>>();
  let section: Record<string, string> = {};
  let option: { key: string; indent: number } | undefined;
  for (const line of text.split(/\r\n?|\n/).filter((candidate) => /^\s*[^\s#;]/.test(candidate))) {
    const [content, indent] = [line.trim(), line.search(/\S/)];
    const [, sectionName, key, value] = /^(?:\[(.+)\]|(.+?)\s*[=:]\s*(.*))/.exec(content) ?? [];
    if (option && indent > option.indent) {
      section[option.key] = `${section[option.key]}\n${content}`.trim();
    } else if (sectionName) {
      [section, option] = [sections.getOrInsert(sectionName, {}), undefined];
    } else if (key) {
      option = { key: key.toLowerCase().replaceAll('_', '-').replace(/^--/, ''), indent };
      section[option.key] = value!;
    }
  }
  return Object.fromEntries(sections);
}
