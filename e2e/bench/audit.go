package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// unit is one file of the program that is compiled. Small files make for many processes
// and opens, and so for more audit in each second than large ones.
const unit = `#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int order(const void *a, const void *b) { return strcmp(*(char **)a, *(char **)b); }
int sort%d(FILE *in) {
	char *lines[512], line[256];
	int n = 0;
	while (n < 512 && fgets(line, sizeof line, in)) lines[n++] = strdup(line);
	qsort(lines, n, sizeof *lines, order);
	for (int i = 0; i < n; i++) fputs(lines[i], stdout), free(lines[i]);
	return n;
}
`

func (b *bench) compile(ctx context.Context) error {
	const units = 60
	var files []testimage.File
	for i := range units {
		files = append(files, testimage.File{Name: fmt.Sprintf("src/%d.c", i), Body: fmt.Sprintf(unit, i)})
	}
	const gcc = "/usr/bin/gcc"
	sample := b.path("sample.c")
	if err := os.WriteFile(sample, []byte(files[0].Body), 0o600); err != nil {
		return err
	}
	parts := []string{gcc, "/usr/bin/as"}
	for _, query := range []string{"-print-prog-name=cc1", "-M"} { // the compiler proper, and the headers
		paths, err := output(ctx, gcc, "-O2", query, sample)
		if err != nil {
			return err
		}
		parts = append(parts, slices.DeleteFunc(strings.Fields(paths), func(path string) bool { return !strings.HasPrefix(path, "/usr/") })...)
	}
	return b.audited(ctx, race{fmt.Sprintf("gcc -O2 on %d files", units), "ms", 9, target{most: 1.05}},
		"for f in /src/*.c; do gcc -O2 -c $f; done", parts, files...)
}

// unpack takes the source of Go's standard library, which every checkout has at hand.
func (b *bench) unpack(ctx context.Context) error {
	root, err := output(ctx, "go", "env", "GOROOT")
	if err != nil {
		return err
	}
	archive := b.path("source.tar")
	if _, err := output(ctx, "tar", "-chf", archive, "--mode", "u+w", "--owner", "0", "--group", "0", "-C", filepath.Join(strings.TrimSpace(root), "src"), "."); err != nil {
		return err
	}
	names, err := output(ctx, "tar", "-tf", archive)
	if err != nil {
		return err
	}
	content, err := os.ReadFile(archive)
	if err != nil {
		return err
	}
	title := fmt.Sprintf("GNU tar unpacking %d files, %d MiB", strings.Count(names, "\n"), len(content)>>20)
	return b.audited(ctx, race{title, "ms", 9, target{most: 1.25}},
		"/usr/bin/tar -xf /source.tar", []string{"/usr/bin/tar"}, testimage.File{Name: "source.tar", Body: string(content)})
}

// audited times a script inside sandboxes whose image has the host's programs and the
// files. Each sandbox first reads the first file, which a new mount has not cached.
func (b *bench) audited(ctx context.Context, r race, script string, programs []string, files ...testimage.File) error {
	img, err := testimage.WithPrograms(b.busybox, append(programs, "strace")...)
	if err != nil {
		return err
	}
	layer, err := testimage.Layer(files...)
	if err != nil {
		return err
	}
	img, err = mutate.AppendLayers(img, layer)
	if err != nil {
		return err
	}
	if err := b.use(img); err != nil {
		return err
	}
	timed := []string{"sh", "-ec", "cd /tmp; cat /" + files[0].Name + " >/dev/null; echo set; " + script + "; echo ready"}
	with := func(name, level string, wrapper ...string) contender {
		args := slices.Concat(everyCPU(), []string{"--audit", level, "--"}, wrapper, timed)
		return toReady(name, false, b.sandboxed(plan.Namespace, args...)...)
	}
	return b.run(ctx, r, with("standard audit", "standard"), with("audit off", "off"), with("audit off, strace -f", "off", "strace", "-f", "-o", "/dev/null"))
}
