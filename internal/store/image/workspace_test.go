package image

import (
	"archive/tar"
	"bytes"
	"fmt"
	"testing"
)

func TestPeekFileReadsTheTopmostLayer(t *testing.T) {
	var img Image
	extend := func(files ...string) {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, name := range files {
			content := fmt.Sprint(name, " of layer ", len(img.Layers))
			if err := w.WriteHeader(&tar.Header{Name: name, Size: int64(len(content))}); err != nil {
				t.Fatal(err)
			}
			fmt.Fprint(w, content)
		}
		err := w.Close()
		if err == nil {
			img, err = img.Extend(t.Context(), t.TempDir(), &archive, noLimit)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	files := []string{"etc/passwd", "etc/group", "etc/shadow"}
	for i := range 400 { // so that the directory has several blocks
		files = append(files, fmt.Sprint("etc/a-file-with-a-long-name-", i))
	}
	extend(files...)
	extend("etc/passwd", "etc/.wh.shadow")
	extend("other")
	for name, want := range map[string]string{
		"etc/passwd": "etc/passwd of layer 1", "etc/group": "etc/group of layer 0", "etc/shadow": "", "etc/none": "", "etc": "", "other/below": "",
	} {
		if got, err := img.PeekFile(name); err != nil || string(got) != want {
			t.Errorf("%s is %q, want %q: %v", name, got, want, err)
		}
	}
}
