package registry

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	// pyVersion matches a version of PEP 440, in any of its spellings.
	pyVersion = lazy.Regexp(`(?i)^v?(?:(\d+)!)?(\d+(?:\.\d+)*)` +
		`(?:[-_.]?(alpha|a|beta|b|preview|pre|c|rc)[-_.]?(\d*))?` +
		`(-(\d+)|[-_.]?(?:post|rev|r)[-_.]?(\d*))?([-_.]?dev[-_.]?(\d*))?(?:\+[a-z\d._-]+)?$`)
	pySeparators = lazy.Regexp(`[-_.]+`)
	pyBuilt      = lazy.Regexp(`^([\w.]+)-([\w.!+]+)(?:-[\w.+-]+)?\.(?:whl|egg)$`)
	pySource     = lazy.Regexp(`^([\w.!+-]+)\.(?:tar\.gz|tar\.bz2|tar\.xz|tgz|tar|zip)$`)
)

// normalizeProject returns a project's name as PEP 503 spells it.
func normalizeProject(name string) string {
	return pySeparators().ReplaceAllString(strings.ToLower(name), "-")
}

// parseDistribution returns the project and version in the name of a wheel, an egg or a source archive.
func parseDistribution(filename string) (project, version string, ok bool) {
	if m := pyBuilt().FindStringSubmatch(filename); m != nil {
		return normalizeProject(m[1]), m[2], true
	}
	m := pySource().FindStringSubmatch(filename)
	if m == nil {
		return "", "", false
	}
	// In an older archive's name, both parts may have hyphens, and the version any form.
	stem := m[1]
	for i := 1; i < len(stem)-1; i++ {
		if stem[i] != '-' {
			continue
		}
		if pyVersion.MatchString(stem[i+1:]) {
			return normalizeProject(stem[:i]), stem[i+1:], true
		}
		if !ok && '0' <= stem[i+1] && stem[i+1] <= '9' {
			project, version, ok = normalizeProject(stem[:i]), stem[i+1:], true
		}
	}
	return project, version, ok
}

// pyRank returns numbers that order versions as PyPI does to choose a project's latest: as in
// PEP 440, but with every pre-release below every release. What is not a version ranks lowest.
func pyRank(version string) []int {
	m := pyVersion().FindStringSubmatch(strings.ToLower(version))
	if m == nil {
		return []int{-1}
	}
	number := func(digits string) int {
		n, _ := strconv.Atoi(digits) // none means 0, and too many the largest
		return n
	}
	final, phase, post, dev := 1, math.MaxInt, -1, math.MaxInt
	if m[5] != "" {
		post = number(m[6] + m[7])
	}
	if m[8] != "" {
		final, dev = 0, number(m[9])
	}
	if m[3] != "" {
		final, phase = 0, min(int(m[3][0]), 'c') // the other spellings mean rc
	} else if m[8] != "" && m[5] == "" {
		phase = 0
	}
	var release []int
	for part := range strings.SplitSeq(m[2], ".") {
		release = append(release, number(part))
	}
	for len(release) > 0 && release[len(release)-1] == 0 {
		release = release[:len(release)-1]
	}
	return slices.Concat([]int{final, number(m[1])}, release, []int{-1, phase, number(m[4]), post, dev})
}
