package client

import (
	"strings"
	"testing"
)

func TestParseConstraint(t *testing.T) {
	for text, want := range map[string][3]string{
		"${meta.rack} = r1":                     {"${meta.rack}", "=", "r1"},
		"meta.rack=r1":                          {"${meta.rack}", "=", "r1"},
		" node.class != spot, cheap ":           {"${node.class}", "!=", "spot, cheap"},
		"attr.cpu.numcores>=8":                  {"${attr.cpu.numcores}", ">=", "8"},
		"${attr.kernel.version} version >= 6.1": {"${attr.kernel.version}", "version", ">= 6.1"},
		"node.unique.name regexp ^a=b$":         {"${node.unique.name}", "regexp", "^a=b$"},
		"meta.gpu is_not_set":                   {"${meta.gpu}", "is_not_set", ""},
	} {
		c, err := ParseConstraint(text)
		if err != nil || [3]string{c.LTarget, c.Operand, c.RTarget} != want {
			t.Errorf("%q gives %+v, %v", text, c, err)
		}
	}
	for text, want := range map[string]string{
		"":                              "ATTRIBUTE OPERATOR VALUE",
		" = r1":                         "single quotes",
		"meta.rack":                     "ATTRIBUTE OPERATOR VALUE",
		"rack = r1":                     `no "rack"`,
		"node.name = a":                 `no "node.name"`,
		"meta.rack =~ r":                `"=~" is not one of`,
		"meta.rack distinct_property 1": "is not one of",
		"meta.rack =":                   "needs a value",
		`meta.rack != "r1"`:             "without its quotes",
		"meta.rack!='r1'":               "without its quotes",
		"meta.rack is_set r1":           "takes no value",
	} {
		if _, err := ParseConstraint(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}
