package driver

import (
	"reflect"
	"strings"
	"testing"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/paddock-sandbox/paddock/policy"
)

type object = map[string]any

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got error %v, want one with %q", err, phrase)
	}
}

// encode gives a value the form in which Nomad sends it.
func encode(t *testing.T, value object) []byte {
	t.Helper()
	data, err := msgpack.Marshal(value)
	must(t, err)
	return data
}

func TestSchemaFollowsTheSpecsTags(t *testing.T) {
	root := schemaOf(reflect.TypeFor[policy.Spec]()).GetObject().GetAttributes()
	if want := reflect.TypeFor[policy.Spec]().NumField(); len(root) != want {
		t.Errorf("the schema has %d fields and the spec %d", len(root), want)
	}
	if args := root["args"].GetAttr(); args.GetType() != "list(string)" || args.GetRequired() {
		t.Errorf("args is %v", args)
	}
	egress := root["egress"].GetBlockValue().GetNested().GetObject().GetAttributes()
	rule := egress["rule"].GetBlockList().GetNested().GetObject().GetAttributes()
	if host := rule["host"].GetAttr(); host.GetType() != "string" || !host.GetRequired() {
		t.Errorf("egress.rule.host is %v", host)
	}
}

func TestNomadAndPaddockReadAConfigAlike(t *testing.T) {
	want, err := policy.ParseSpec("config.hcl", []byte(`
		image      = "alpine"
		entrypoint = []
		egress {
		  rule { host = "a.test" }
		  rule {
		    host    = "b.test"
		    methods = ["GET"]
		  }
		  max_connections = 70000
		}`))
	must(t, err)
	got, err := decode[policy.Spec](encode(t, object{
		"image": "alpine", "entrypoint": []string{}, "args": nil, "command": nil, "limits": nil,
		"egress": object{
			"allow":           nil,
			"max_connections": 70000,
			"rule":            []object{{"host": "a.test", "methods": nil}, {"host": "b.test", "methods": []string{"GET"}}},
		},
	}))
	must(t, err)
	if !reflect.DeepEqual(got, want) {
		t.Errorf("decoded %#v with %#v\nwant %#v with %#v", got, got.Egress, want, want.Egress)
	}
}

func TestNumberThatIsNoIntIsRefusedByName(t *testing.T) {
	for _, number := range []any{1.5, "0.1", "100000000000000000000"} {
		_, err := decode[policy.Spec](encode(t, object{"limits": object{"pids": number}}))
		wantError(t, err, "limits.pids")
	}
}
