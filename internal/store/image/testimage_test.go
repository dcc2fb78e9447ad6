package image

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestRealProgramsRun(t *testing.T) {
	testenv.NeedProgram(t, "busybox")
	testenv.NeedProgram(t, "/usr/bin/python3")
	for name, c := range map[string]struct {
		img          v1.Image
		script, want string
	}{
		"busybox": {must(testimage.Busybox()), "id -u agent; stat -c %a /tmp", "1000\n1777\n"},
		"programs": {
			must(testimage.WithPrograms(must(testimage.Busybox()), "/usr/bin/stat")),
			"/usr/bin/stat --printf %U /home/agent", "agent",
		},
		"python": {
			must(testimage.Python()),
			`python -vc 'import ssl, urllib.request, json, ctypes; ssl.create_default_context(); print("ok")' 2>/tmp/log
			 grep -c 'bytecode is stale' /tmp/log; python3 -c 'print(2)'`, "ok\n0\n2\n",
		},
	} {
		t.Run(name, func(t *testing.T) {
			img := mustPull(t, NewStore(t.TempDir()), layoutOf(t, c.img))
			mounted(t, img, func(root string) error {
				cmd := exec.Command("/bin/sh", "-c", c.script)
				cmd.Env, cmd.Dir, cmd.Stderr = img.Config.Env, "/", os.Stderr
				cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: root}
				if out, err := cmd.Output(); err != nil || string(out) != c.want {
					return fmt.Errorf("printed %q, want %q: %w", out, c.want, err)
				}
				return nil
			})
		})
	}
}
