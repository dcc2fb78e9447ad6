package jobspec

import (
	"crypto"
	_ "crypto/md5" // these four are for digest
	_ "crypto/sha1"
	_ "crypto/sha256"
	_ "crypto/sha512"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/hashicorp/go-cty-funcs/cidr"
	"github.com/hashicorp/go-cty-funcs/uuid"
	"github.com/hashicorp/hcl/v2/ext/tryfunc"
	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	yaml "github.com/zclconf/go-cty-yaml"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"
	"github.com/zclconf/go-cty/cty/function/stdlib"
)

// functions returns those of Nomad's functions that we have. Paths start at dir.
func functions(dir string) map[string]function.Function {
	resolve := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(dir, path)
	}
	read := func(path string) (string, error) {
		data, err := readFile(resolve(path))
		if len(data) > MaxSize {
			return "", fmt.Errorf("%s is %w", path, errTooLarge)
		}
		return string(data), err
	}
	encode := func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }

	return map[string]function.Function{
		"abs": stdlib.AbsoluteFunc, "ceil": stdlib.CeilFunc, "floor": stdlib.FloorFunc, "log": stdlib.LogFunc,
		"max": stdlib.MaxFunc, "min": stdlib.MinFunc, "parseint": stdlib.ParseIntFunc, "pow": stdlib.PowFunc,
		"signum": stdlib.SignumFunc,

		"chomp": stdlib.ChompFunc, "format": stdlib.FormatFunc, "formatlist": stdlib.FormatListFunc,
		"indent": indent(), "join": stdlib.JoinFunc, "lower": stdlib.LowerFunc,
		"regex_replace": stdlib.RegexReplaceFunc, "replace": stdlib.ReplaceFunc, "split": stdlib.SplitFunc,
		"strlen": stdlib.StrlenFunc, "strrev": stdlib.ReverseFunc, "substr": stdlib.SubstrFunc, "title": stdlib.TitleFunc,
		"trim": stdlib.TrimFunc, "trimprefix": stdlib.TrimPrefixFunc, "trimspace": stdlib.TrimSpaceFunc,
		"trimsuffix": stdlib.TrimSuffixFunc, "upper": stdlib.UpperFunc,

		"chunklist": stdlib.ChunklistFunc, "coalesce": stdlib.CoalesceFunc, "coalescelist": stdlib.CoalesceListFunc,
		"compact": stdlib.CompactFunc, "concat": stdlib.ConcatFunc, "contains": stdlib.ContainsFunc,
		"distinct": stdlib.DistinctFunc, "element": stdlib.ElementFunc, "flatten": stdlib.FlattenFunc,
		"index": stdlib.IndexFunc, "keys": stdlib.KeysFunc, "length": stdlib.LengthFunc, "lookup": stdlib.LookupFunc,
		"merge": stdlib.MergeFunc, "range": stdlib.RangeFunc, "reverse": stdlib.ReverseListFunc,
		"setintersection": stdlib.SetIntersectionFunc, "setunion": stdlib.SetUnionFunc, "slice": stdlib.SliceFunc,
		"sort": stdlib.SortFunc, "values": stdlib.ValuesFunc, "zipmap": stdlib.ZipmapFunc,

		"csvdecode": stdlib.CSVDecodeFunc, "jsondecode": stdlib.JSONDecodeFunc, "jsonencode": stdlib.JSONEncodeFunc,
		"yamldecode": yamlDecode(), "yamlencode": yaml.YAMLEncodeFunc,
		"cidrhost": cidr.HostFunc, "cidrnetmask": cidr.NetmaskFunc, "cidrsubnet": cidr.SubnetFunc, "cidrsubnets": cidr.SubnetsFunc,
		"uuidv4": uuid.V4Func, "uuidv5": uuid.V5Func,
		"formatdate": stdlib.FormatDateFunc, "timeadd": stdlib.TimeAddFunc,
		"can": tryfunc.CanFunc, "try": tryfunc.TryFunc, "convert": typeexpr.ConvertFunc,

		"md5": digest(crypto.MD5), "sha1": digest(crypto.SHA1), "sha256": digest(crypto.SHA256), "sha512": digest(crypto.SHA512),
		"urlencode": infallible(url.QueryEscape), "base64encode": infallible(encode),
		"base64decode": ofText(cty.StringVal, func(s string) (string, error) {
			data, err := base64.StdEncoding.DecodeString(s)
			return string(data), err
		}),

		"basename": infallible(filepath.Base), "dirname": infallible(filepath.Dir),
		"abspath": ofText(cty.StringVal, filepath.Abs), "file": ofText(cty.StringVal, read),
		"filebase64": ofText(cty.StringVal, func(path string) (string, error) {
			data, err := read(path)
			return encode(data), err
		}),
		"fileexists": ofText(cty.BoolVal, func(path string) (bool, error) {
			_, err := os.Stat(resolve(path))
			return err == nil, nil
		}),
	}
}

// indent is cty's, which would allocate any number of spaces, with a bound.
func indent() function.Function {
	return function.New(&function.Spec{
		Params: stdlib.IndentFunc.Params(),
		Type:   function.StaticReturnType(cty.String),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			spaces, _ := args[0].AsBigFloat().Float64()
			if spaces*float64(1+strings.Count(args[1].AsString(), "\n")) > MaxSize {
				return cty.NilVal, fmt.Errorf("the result is %w", errTooLarge)
			}
			return stdlib.IndentFunc.Call(args)
		},
	})
}

// maxAliases bounds YAML, where every few aliases can double a document.
const maxAliases = 24

var yamlAnchor, yamlAlias = regexp.MustCompile(`&[\w-]`), regexp.MustCompile(`\*[\w-]`)

// yamlDecode is the library's, with a bound.
func yamlDecode() function.Function {
	return function.New(&function.Spec{
		Params: yaml.YAMLDecodeFunc.Params(),
		Type:   function.StaticReturnType(cty.DynamicPseudoType),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			if text := args[0].AsString(); yamlAnchor.MatchString(text) && len(yamlAlias.FindAllString(text, maxAliases+1)) > maxAliases {
				return cty.NilVal, fmt.Errorf("the text has more aliases than the limit of %d", maxAliases)
			}
			return yaml.YAMLDecodeFunc.Call(args)
		},
	})
}

// ofText makes a function of one string.
func ofText[T any](wrap func(T) cty.Value, f func(string) (T, error)) function.Function {
	var zero T
	return function.New(&function.Spec{
		Params: []function.Parameter{{Name: "text", Type: cty.String}},
		Type:   function.StaticReturnType(wrap(zero).Type()),
		Impl: func(args []cty.Value, _ cty.Type) (cty.Value, error) {
			result, err := f(args[0].AsString())
			return wrap(result), err
		},
	})
}

func infallible(f func(string) string) function.Function {
	return ofText(cty.StringVal, func(s string) (string, error) { return f(s), nil })
}

func digest(algorithm crypto.Hash) function.Function {
	return infallible(func(s string) string {
		h := algorithm.New()
		h.Write([]byte(s))
		return hex.EncodeToString(h.Sum(nil))
	})
}
