"""Generates random Jinja templates, for comparing src/tokenizer/jinja with Python's Jinja2."""

import random

VARIABLES_JSON = r"""{"s": " a,B <s>é😀 c\n\nd-e ", "blank": "", "tag": "<s>", "digits": "12", "i": 3, "f": 2.5, "n": null,
  "yes": true, "big": 12345678901234567890, "l": [3, 1, 2, 1], "words": ["b", "A", "", "a"], "empty": [],
  "d": {"b": 1.0, "items": "x", "a": null, "update": 2, "<s>": [], "10": {"a": "y"}},
  "rows": [{"a": 2, "b": "x"}, {"a": 1}, {"a": null, "b": ""}]}"""

UNDEFINED = ["u", "d.missing", "l[9]", "n.a", "(1 if false)", "rows[1].b", "d.update"]
STRINGS = ["s", "blank", "tag", "digits", "''", "'a'", "'b'", "'<s>'", "' '", "','", "'x<s> 😀'", "'1.5'", "'ǆß ﬁΣ'", "'\\n'"]
NUMBERS = ["0", "1", "2", "(-1)", "(-3)", "i", "f", "1.0", "0.1", "1e3", "yes", "false"]
CONTAINERS = ["l", "words", "empty", "d", "rows", "[]", "{}", "(1, 'a')", "[u]", "d.items()", "d.keys()", "d.values()"]
OPERATORS = "+ + - * / // % ~ ~ == == != < <= > >= in in and or".split() + ["not in"]
TESTS = """defined undefined none true false boolean integer float number string mapping sequence iterable callable lower upper
odd even escaped divisibleby(@) sameas(none) sameas(false) in(@) eq(@) ne(@) lt(@) ge(@)""".split()
FILTERS = """length count list list list first last reverse sort sort(@) sort(attribute='a') sort(false,true) dictsort
dictsort(by='value') dictsort(reverse=@) min max max(attribute='a') join join(@) join(',',attribute='b') sum items unique
unique(attribute='a') batch(2) batch(3,@) default default(@) default(@,true) d(@) string upper lower capitalize title trim trim(@)
replace(@,@) replace(@,'-',1) wordcount indent indent(@,true) indent(blank=true) tojson tojson(indent=@) tojson(sort_keys=true)
tojson(ensure_ascii=true) safe e int int(@) float abs attr('a') map('string') map('length') map(attribute='b')
map(attribute='b',default=@) select reject select('defined') select('eq',@) reject('in',@) selectattr('b')
selectattr('b','defined') rejectattr('a','none') selectattr('a','==',@)""".split()
METHODS = """strip() strip(@) lstrip(@) rstrip(@) split() split(@) split(@,1) split(none,1) rsplit(@,1) rsplit(none,1)
splitlines() partition(@) rpartition(@) startswith(@) endswith(@) startswith((@,@)) endswith('',@) find(@) find(@,@) rfind(@)
index(@) count(@) removeprefix(@) removesuffix(@) replace(@,@) join(@) upper() lower() title() capitalize() isspace()
isalpha() get(@) get(@,@) items() keys() values()""".split()
# `@` is an operand and `_` a space. `yes and` prevents constant folding, which hides the errors of a slice.
FORMS = """not_@ -@ @[@] @[@] @.a @.b @['a'] @.0 [@,@] (@,) {@:@} @_if_@ @_if_@_else_@ @_<_@_<=_@
@_==_@_==_@ @_+_@_~_@ @_~_@_*_@ i_**_(@|int%4) '%s:%d'_%_(@,@) '{}'.format(@) '%s'|format(@) range(@)|list dict(@) dict(a=@)
namespace(a=@).a (yes_and_@)[@:] (yes_and_@)[:@] (yes_and_@)[::-1] (yes_and_@)[@:@:@]""".split()
LOOP_ATTRIBUTES = "index index0 first last length revindex revindex0 previtem nextitem cycle(1,2) changed(x)".split()
TEXTS = ["", "", "a", " ", "\n", "  \n  ", "\t", "<s>", "-}\n", "\r\n", "\u00a0", "\ufeff", "{ %}"]
NAMES = ["x", "y", "i", "s"]


class TemplateGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def generate_atom(self):
        return self.random.choice(self.random.choice([UNDEFINED, STRINGS, STRINGS, NUMBERS, CONTAINERS, ["n", "none"]]))

    def generate_expression(self, depth):
        if depth == 0:
            return self.generate_atom()
        choose = self.random.choice
        form = choose(
            [
                f"@ {choose(OPERATORS)} @",
                f"@ is {choose(['', 'not '])}{choose(TESTS)}",
                f"@|{choose(FILTERS)}",
                f"@|{choose(FILTERS)}|{choose(['list', *FILTERS])}",
                f"@|{choose(FILTERS)}|list",
                f"{choose(['@', *STRINGS])}.{choose(METHODS)}",
                choose(FORMS).replace("_", " "),
            ]
        )
        first, *rest = form.split("@")
        return first + "".join(self.generate_operand(depth - 1) + part for part in rest)

    def generate_operand(self, depth):
        depth = self.random.randint(0, depth)
        return f"({self.generate_expression(depth)})" if depth else self.generate_atom()

    def generate_tag(self, content, opening="{%", closing="%}"):
        choose = self.random.choice
        left, right = choose(["", "", "-", "+"]), choose(["", "", "-", "" if closing == "}}" else "+"])
        return f"{choose(TEXTS)}{opening}{left} {content} {right}{closing}{choose(TEXTS)}"

    def generate_statements(self, depth, in_loop=False):
        return "".join(self.generate_statement(depth, in_loop) for _ in range(self.random.randint(1, 3)))

    def generate_statement(self, depth, in_loop):
        choose, tag = self.random.choice, self.generate_tag
        name = choose(NAMES)
        value = choose([*NAMES, "ns.a", self.generate_atom(), "'\\n  {% a %}\n'"])
        if depth == 0 or self.random.random() < 0.4:
            simple = [tag(value, "{{", "}}"), tag(f"[{name}]", "{{", "}}"), tag(f"set {name} = {value}"), tag("c", "{#", "#}")]
            simple += [tag(f"set ns.a = {value}"), tag("raw").replace("+%}", "%}") + "{{ x }}" + tag("endraw")]
            looping = [tag("break"), tag("continue"), tag(f"loop.{choose(LOOP_ATTRIBUTES)}", "{{", "}}")]
            return choose(simple + looping * 2 * in_loop)

        def generate_body(is_loop=in_loop):
            return self.generate_statements(depth - 1, is_loop)

        def generate_loop():
            source = choose([f"{name} in l", f"{name} in u", f"{name} in tag", "x, y in d.items()", f"{name} in words|select"])
            condition = choose(["", "", f" if {name} != 1", " if not ns.a"])
            return tag(f"for {source}{condition}") + generate_body(True) + choose(["", tag("else") + generate_body(False)]) + tag("endfor")

        def generate_macro():
            definition = tag(f"macro m({choose(['', 'x', 'x, y=x', 'y=i'])})") + generate_body(False)
            definition += choose(["", "", "{{ varargs }}{{ kwargs|list }}", "{{ caller(1) if caller }}"]) + tag("endmacro")
            call = f"m({choose(['', '', value, value, f'y={value}', '*l', 'u, none'])})"
            return definition + generate_body() + choose([tag(call, "{{", "}}")] * 3 + [tag(f"call(y) {call}") + generate_body(False) + tag("endcall")])

        return choose(
            [
                generate_loop,
                generate_loop,
                generate_macro,
                lambda: tag(f"if {value}") + generate_body() + choose(["", tag("else") + generate_body(), tag(f"elif {name}") + generate_body()]) + tag("endif"),
                lambda: tag(f"set {name}{choose(['', ' | trim'])}") + generate_body() + tag("endset"),
                lambda: tag("filter upper") + generate_body() + tag("endfilter"),
                lambda: tag(f"with {name} = {value}") + generate_body() + tag("endwith"),
                lambda: tag("generation") + generate_body(False) + tag("endgeneration"),
            ]
        )()

    def generate_template(self):
        if self.random.random() < 0.1:
            return "{% set ns = namespace() %}" + self.generate_statements(2)
        # A list shows the type of its item: an undefined value prints as `Undefined`.
        return self.random.choice(["{{ %s }}", "{{ [%s] }}"]) % self.generate_expression(self.random.choice([1, 1, 2, 3]))
