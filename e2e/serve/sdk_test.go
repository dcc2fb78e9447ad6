//go:build e2e

package serve_test

import "testing"

// eachSDK runs the Python and JavaScript versions of a script, each against a server of its own.
func eachSDK(t *testing.T, script string, start func(*testing.T) *server) {
	t.Run("python", func(t *testing.T) { start(t).run(t, python, script+".py") })
	t.Run("python-2.31", func(t *testing.T) { start(t).run(t, oldPython, script+".py") })
	t.Run("javascript", func(t *testing.T) { start(t).run(t, node, script+".cjs") })
}

func TestLifecycle(t *testing.T) {
	eachSDK(t, "lifecycle", func(t *testing.T) *server { return serve(t) })
}
