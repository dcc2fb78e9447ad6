// Command paddock-fetch checks out one commit of a repository, in a sandbox whose image
// may have no git. It is embedded in the paddock binary, and runs as the task's user
// under the task's rules. It runs no hook or filter, and fetches no submodule.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-git/go-billy/v5/osfs"
	"github.com/go-git/go-git/v5"
	"github.com/go-git/go-git/v5/config"
	"github.com/go-git/go-git/v5/plumbing"
	"github.com/go-git/go-git/v5/plumbing/cache"
	"github.com/go-git/go-git/v5/storage/filesystem"
)

func main() {
	if len(os.Args) != 4 {
		fmt.Fprintln(os.Stderr, "usage: paddock-fetch URL REF DIR")
		os.Exit(2)
	}
	if err := checkOut(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func checkOut(url, ref, dir string) error {
	storage := filesystem.NewStorageWithOptions(osfs.New(filepath.Join(dir, git.GitDirName)),
		cache.NewObjectLRU(8*cache.MiByte), filesystem.Options{LargeObjectThreshold: 1 << 20})
	// The default file system would rewrite the targets of absolute links.
	repo, err := git.Init(storage, osfs.New(dir, osfs.WithBoundOS()))
	if err != nil {
		return err
	}
	remote, err := repo.CreateRemote(&config.RemoteConfig{Name: git.DefaultRemoteName, URLs: []string{url}})
	if err != nil {
		return err
	}
	name, fetched, err := fetch(remote, ref)
	if err != nil {
		return err
	}
	commit, err := repo.ResolveRevision(plumbing.Revision(fetched))
	if err != nil {
		return fmt.Errorf("the repository has no commit %s: %w", fetched, err)
	}
	tree, err := repo.Worktree()
	if err != nil {
		return err
	}
	options := git.CheckoutOptions{Hash: *commit, Force: true}
	if name.IsBranch() {
		options.Branch, options.Create = name, true
	}
	return tree.Checkout(&options)
}

// fetch returns the remote's full name for ref, and the revision that it is here.
func fetch(remote *git.Remote, ref string) (name plumbing.ReferenceName, fetched string, err error) {
	shallow := func(source, destination string) error {
		return remote.Fetch(&git.FetchOptions{RefSpecs: []config.RefSpec{config.RefSpec("+" + source + ":" + destination)}, Depth: 1, Tags: git.NoTags})
	}
	const detached = "refs/remotes/origin/HEAD"
	if plumbing.IsHash(ref) {
		err := shallow(ref, detached)
		if errors.Is(err, git.ErrExactSHA1NotSupported) {
			err = remote.Fetch(&git.FetchOptions{Tags: git.AllTags})
		}
		return "", ref, err
	}

	name, err = find(remote, cmp.Or(ref, "HEAD"))
	if err != nil {
		return "", "", err
	}
	switch {
	case name.IsBranch():
		fetched = plumbing.NewRemoteReferenceName(git.DefaultRemoteName, name.Short()).String()
	case name.IsTag():
		fetched = name.String()
	default:
		fetched = detached
	}
	return name, fetched, shallow(name.String(), fetched)
}

func find(remote *git.Remote, ref string) (plumbing.ReferenceName, error) {
	offered, err := remote.List(&git.ListOptions{Timeout: 300})
	if err != nil {
		return "", err
	}
	for _, prefix := range []string{"", "refs/heads/", "refs/tags/", "refs/"} {
		if i := slices.IndexFunc(offered, func(r *plumbing.Reference) bool { return r.Name().String() == prefix+ref }); i >= 0 {
			return cmp.Or(offered[i].Target(), offered[i].Name()), nil
		}
	}
	return "", fmt.Errorf("the repository has no branch or tag %q; a commit takes its full hash", ref)
}
