//go:build e2e && slow

package mcp_test

import (
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestSlowChartsAreImages(t *testing.T) {
	packages := installed(t, "charts/lib/python3*/site-packages")
	image := target.Image(t, "charts", func() (v1.Image, error) {
		base, err := testimage.Python()
		must(t, err)
		return testimage.WithPrograms(base, packages)
	})
	c := start(t, target.Local(t), image, "--env", "PYTHONPATH="+packages)
	shown := c.python(t, "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar(['a'], [1]); print('drawn')").ok("drawn").Content
	if len(shown) != 3 || shown[1].MimeType != "image/png" || shown[1].Data == shown[2].Data {
		t.Errorf("two charts came back as %.100v", shown)
	}
}
