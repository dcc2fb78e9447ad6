//go:build e2e

package scale_test

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/paddock-sandbox/paddock/internal/client"
)

// A size is that of a cluster. Each sandbox is a job of its own.
type size struct{ sandboxes, nodes int }

// A row is the cost of one thing that a user does.
type row struct {
	name string
	// perNode is how many requests each further node may add, for what shows every sandbox.
	perNode int64
	cost
}

func TestCostIsTheSameAtTwoSizes(t *testing.T) {
	w := newWorld(t)
	compare(w, w.serve(), size{12, 1}, size{72, 6})
}

// compare fills the cluster through a server, and checks that nothing costs more in the larger one than it may.
func compare(w *world, server *program, small, large size) {
	room := large.sandboxes/large.nodes + 2
	w.growTo(small.nodes, max(room, small.sandboxes/small.nodes+2))
	server.create(bob)
	server.fill(small.sandboxes - 1)
	before := costs(w, server, small)
	w.growTo(large.nodes, room)
	server.fill(large.sandboxes - small.sandboxes)
	after := costs(w, server, large)

	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\t%d on %d nodes: requests\tbytes\t%d on %d nodes: requests\tbytes\n", small.sandboxes, small.nodes, large.sandboxes, large.nodes)
	for i, a := range after {
		b := before[i]
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\n", a.name, b.requests, b.bytes, a.requests, a.bytes)
		// A start or a stop takes more or fewer looks at Nomad, by how soon that answers.
		const slack = 8
		if a.requests > b.requests+slack+a.perNode*int64(large.nodes-small.nodes) || a.perNode == 0 && a.bytes > 3*b.bytes+1000 {
			w.t.Errorf("the cost of %q grew from %+v to %+v", a.name, b.cost, a.cost)
		}
	}
	must(w.t, table.Flush())
	w.t.Log("\n" + text.String())
}

func costs(w *world, server *program, s size) (rows []row) {
	t := w.t
	add := func(name string, perNode int64, c cost) { rows = append(rows, row{name, perNode, c}) }
	ask := func(key string, status int, request, body string) cost {
		return server.least(func() { server.as(key, status, request, body) })
	}

	var box sandbox
	most := cost{math.MaxInt64, math.MaxInt64}
	create, list, kill := most, most, most
	for range 4 { // each listing follows a change
		create = create.orLess(server.measure(func() { box = server.create(alice) }))
		list = list.orLess(server.measure(func() { server.list(alice, "limit=10") }))
		kill = kill.orLess(server.measure(func() { server.as(alice, http.StatusNoContent, "DELETE "+box.path(), "") }))
	}
	add("serve: create", 0, create)
	add("serve: kill", 0, kill)
	add("serve: list, after a kill and a create", 0, list)
	box = server.create(alice)
	add("serve: create, over the quota", 0, ask(bob, http.StatusTooManyRequests, "POST /sandboxes", "{}"))
	add("serve: get", 0, ask(alice, http.StatusOK, "GET "+box.path(), ""))
	add("serve: get, of no sandbox", 0, ask(alice, http.StatusNotFound, "GET /sandboxes/"+client.NewName(), ""))
	add("serve: connect", 0, ask(alice, http.StatusOK, "POST "+box.path()+"/connect", "{}"))
	add("serve: list, a page of 10", 0, ask(alice, http.StatusOK, "GET /v2/sandboxes?limit=10", ""))
	add("serve: a call to envd", 0, server.least(func() {
		_, err := server.try(http.StatusOK, "POST /process.Process/List", "{}", "E2b-Sandbox-Id", box.ID, "X-Access-Token", box.Token)
		must(t, err)
	}))

	m, token := w.newMeter(), w.grant("viewer", viewerRights)
	run := func(lines int, args ...string) cost {
		return m.measure(func() {
			output, err := m.command(t, token, append(args, "--nomad")...).CombinedOutput()
			if err != nil || lines > 0 && strings.Count(string(output), "\n") != lines {
				t.Fatalf("%v: got %d lines, want %d (%v):\n%.2000s", args, strings.Count(string(output), "\n"), lines, err, output)
			}
		})
	}
	add("a command on one sandbox", 0, run(0, "resume", box.ID))
	server.as(alice, http.StatusNoContent, "DELETE "+box.path(), "")
	add("ls", 8, run(1+s.sandboxes, "ls"))
	add("ls -q", 4, run(s.sandboxes, "ls", "-q"))

	console := w.start("", "console")
	defer console.kill()
	page := func() {
		answer, err := console.try(http.StatusOK, "GET /views/sandboxes", "", "Authorization", "Bearer "+token)
		if err != nil || !strings.Contains(strings.ReplaceAll(string(answer), ",", ""), fmt.Sprintf("<dt>Running</dt><dd>%d</dd>", s.sandboxes)) {
			t.Fatalf("the console does not count every sandbox (%v): %.2000s", err, answer)
		}
	}
	add("console: a token's first page", 4, console.measure(page))
	eventually(t, func() error { // it refreshes in the background
		if c := console.measure(page); c.requests > 0 {
			return fmt.Errorf("a further page of the console costs %+v", c)
		}
		return nil
	})

	// This is what the console does in the background, and serve.
	t.Setenv("NOMAD_ADDR", m.url)
	c := watching(t, token)
	add("console: a refresh", 4, m.least(func() {
		view, err := c.Overview(t.Context(), "")
		if err != nil || len(view.Sandboxes) != s.sandboxes {
			t.Fatalf("the overview has %d of %d sandboxes (%v)", len(view.Sandboxes), s.sandboxes, err)
		}
	}))
	add("serve: looking for others' changes", 0, m.least(func() { names(t, c, "default") }))
	return rows
}

// watching returns a client of the Nomad at NOMAD_ADDR that watches.
func watching(t *testing.T, token string) *client.Client {
	c, err := client.NomadAs(token)
	must(t, err)
	t.Cleanup(c.Close)
	c.Watch(t.Context())
	return c
}

func names(t *testing.T, c *client.Client, namespace string) (names []string) {
	t.Helper()
	boxes, err := c.List(t.Context(), namespace)
	must(t, err)
	for _, box := range boxes {
		names = append(names, box.Name)
	}
	return names
}
