"""Every property of platforms and devices that is asked for, with its number and its decoder.

Left out are CL_KERNEL_PREFERRED_WORK_GROUP_SIZE_MULTIPLE, which needs a built kernel, and
CL_DEVICE_P2P_DEVICES_AMD, whose handles mean nothing outside the probe.
"""

from syncd.opencl.probe.decoding import (
    Table,
    amd_topology,
    boolean,
    constant,
    constants,
    flags,
    luid,
    named_versions,
    number,
    pci_bus_info,
    queue_families,
    sizes,
    text,
    uints,
    uuid,
)

# These decoders give flags and constants the specification's names.
device_types = flags("CL_DEVICE_TYPE_{}", "DEFAULT CPU GPU ACCELERATOR CUSTOM")
fp_config = flags(
    "CL_FP_{}",
    "DENORM INF_NAN ROUND_TO_NEAREST ROUND_TO_ZERO ROUND_TO_INF FMA SOFT_FLOAT"
    " CORRECTLY_ROUNDED_DIVIDE_SQRT",
)
cache_type = constant({0: "CL_NONE", 1: "CL_READ_ONLY_CACHE", 2: "CL_READ_WRITE_CACHE"})
local_memory_type = constant({0: "CL_NONE", 1: "CL_LOCAL", 2: "CL_GLOBAL"})
queue_properties = flags(
    "CL_QUEUE_{}", "OUT_OF_ORDER_EXEC_MODE_ENABLE PROFILING_ENABLE ON_DEVICE ON_DEVICE_DEFAULT"
)
execution = flags("CL_EXEC_{}", "KERNEL NATIVE_KERNEL")
partitions = constants(
    "N",
    "CL_DEVICE_PARTITION_{}",
    {
        0x1086: "EQUALLY",
        0x1087: "BY_COUNTS",
        0x1088: "BY_AFFINITY_DOMAIN",
        0x4052: "BY_NAMES_INTEL",
    },
)
affinity_domains = flags(
    "CL_DEVICE_AFFINITY_DOMAIN_{}", "NUMA L4_CACHE L3_CACHE L2_CACHE L1_CACHE NEXT_PARTITIONABLE"
)
svm = flags("CL_DEVICE_SVM_{}", "COARSE_GRAIN_BUFFER FINE_GRAIN_BUFFER FINE_GRAIN_SYSTEM ATOMICS")
atomics = flags(
    "CL_DEVICE_ATOMIC_{}",
    "ORDER_RELAXED ORDER_ACQ_REL ORDER_SEQ_CST SCOPE_WORK_ITEM SCOPE_WORK_GROUP SCOPE_DEVICE"
    " SCOPE_ALL_DEVICES",
)
device_enqueue = flags("CL_DEVICE_QUEUE_{}", "SUPPORTED REPLACEABLE_DEFAULT")

termination = flags("CL_DEVICE_TERMINATE_CAPABILITY_{}_KHR", "CONTEXT")
dot_products = flags("CL_DEVICE_INTEGER_DOT_PRODUCT_INPUT_{}_KHR", "4x8BIT_PACKED 4x8BIT")
kernel_clocks = flags("CL_DEVICE_KERNEL_CLOCK_SCOPE_{}_KHR", "DEVICE WORK_GROUP SUB_GROUP")
command_buffers = flags(
    "CL_COMMAND_BUFFER_CAPABILITY_{}_KHR",
    "KERNEL_PRINTF DEVICE_SIDE_ENQUEUE SIMULTANEOUS_USE OUT_OF_ORDER MULTIPLE_QUEUE",
)
mutable_dispatch = flags(
    "CL_MUTABLE_DISPATCH_{}_KHR", "GLOBAL_OFFSET GLOBAL_SIZE LOCAL_SIZE ARGUMENTS EXEC_INFO"
)
memory_handles = constants(
    "I",
    "CL_EXTERNAL_MEMORY_HANDLE_{}_KHR",
    {0x2060: "OPAQUE_FD", 0x2061: "OPAQUE_WIN32", 0x2062: "OPAQUE_WIN32_KMT", 0x2067: "DMA_BUF"},
)
semaphore_types = constants("I", "CL_SEMAPHORE_TYPE_{}_KHR", {1: "BINARY"})
semaphore_handles = constants(
    "I",
    "CL_SEMAPHORE_HANDLE_{}_KHR",
    {0x2055: "OPAQUE_FD", 0x2056: "OPAQUE_WIN32", 0x2057: "OPAQUE_WIN32_KMT", 0x2058: "SYNC_FD"},
)
fission_types = constants(
    "Q",
    "CL_DEVICE_PARTITION_{}_EXT",
    {0x4050: "EQUALLY", 0x4051: "BY_COUNTS", 0x4052: "BY_NAMES", 0x4053: "BY_AFFINITY_DOMAIN"},
)
fission_domains = constants(
    "Q",
    "CL_AFFINITY_DOMAIN_{}_EXT",
    {
        0x1: "L1_CACHE",
        0x2: "L2_CACHE",
        0x3: "L3_CACHE",
        0x4: "L4_CACHE",
        0x10: "NUMA",
        0x100: "NEXT_FISSIONABLE",
    },
)
fp_atomics = flags(
    "CL_DEVICE_{}_EXT",
    "GLOBAL_FP_ATOMIC_LOAD_STORE GLOBAL_FP_ATOMIC_ADD GLOBAL_FP_ATOMIC_MIN_MAX"
    " - - - - - - - - - - - - -"
    " LOCAL_FP_ATOMIC_LOAD_STORE LOCAL_FP_ATOMIC_ADD LOCAL_FP_ATOMIC_MIN_MAX",
)

intel_features = flags("CL_DEVICE_FEATURE_FLAG_{}_INTEL", "DP4A DPAS")
shared_memory = flags(
    "CL_UNIFIED_SHARED_MEMORY_{}_INTEL",
    "ACCESS ATOMIC_ACCESS CONCURRENT_ACCESS CONCURRENT_ATOMIC_ACCESS",
)
arm_termination = flags("CL_DEVICE_CONTROLLED_TERMINATION_{}_ARM", "SUCCESS FAILURE QUERY")
arm_scheduling = flags(
    "CL_DEVICE_SCHEDULING_{}_ARM",
    "KERNEL_BATCHING WORKGROUP_BATCH_SIZE WORKGROUP_BATCH_SIZE_MODIFIER DEFERRED_FLUSH"
    " REGISTER_ALLOCATION WARP_THROTTLING COMPUTE_UNIT_BATCH_QUEUE_SIZE COMPUTE_UNIT_LIMIT",
)

PLATFORM_PROPERTIES: Table = {
    "1.0": (
        ("CL_PLATFORM_NAME", 0x0902, text),
        ("CL_PLATFORM_VENDOR", 0x0903, text),
        ("CL_PLATFORM_VERSION", 0x0901, text),
        ("CL_PLATFORM_PROFILE", 0x0900, text),
        ("CL_PLATFORM_EXTENSIONS", 0x0904, text),
    ),
    "2.1": (("CL_PLATFORM_HOST_TIMER_RESOLUTION", 0x0905, number),),
    "3.0 cl_khr_extended_versioning": (
        ("CL_PLATFORM_NUMERIC_VERSION", 0x0906, number),
        ("CL_PLATFORM_EXTENSIONS_WITH_VERSION", 0x0907, named_versions),
    ),
    "cl_khr_icd": (("CL_PLATFORM_ICD_SUFFIX_KHR", 0x0920, text),),
    "cl_khr_external_memory": (
        ("CL_PLATFORM_EXTERNAL_MEMORY_IMPORT_HANDLE_TYPES_KHR", 0x2044, memory_handles),
    ),
    "cl_khr_semaphore": (("CL_PLATFORM_SEMAPHORE_TYPES_KHR", 0x2036, semaphore_types),),
    "cl_khr_external_semaphore": (
        ("CL_PLATFORM_SEMAPHORE_IMPORT_HANDLE_TYPES_KHR", 0x2037, semaphore_handles),
        ("CL_PLATFORM_SEMAPHORE_EXPORT_HANDLE_TYPES_KHR", 0x2038, semaphore_handles),
    ),
    "cl_amd_object_metadata": (("CL_PLATFORM_MAX_KEYS_AMD", 0x403C, number),),
}

# Those that each version of OpenCL gives every device.
CORE_PROPERTIES: Table = {
    "1.0": (
        ("CL_DEVICE_NAME", 0x102B, text),
        ("CL_DEVICE_VENDOR", 0x102C, text),
        ("CL_DEVICE_VENDOR_ID", 0x1001, number),
        ("CL_DEVICE_VERSION", 0x102F, text),
        ("CL_DRIVER_VERSION", 0x102D, text),
        ("CL_DEVICE_TYPE", 0x1000, device_types),
        ("CL_DEVICE_PROFILE", 0x102E, text),
        ("CL_DEVICE_EXTENSIONS", 0x1030, text),
        ("CL_DEVICE_AVAILABLE", 0x1027, boolean),
        ("CL_DEVICE_COMPILER_AVAILABLE", 0x1028, boolean),
        ("CL_DEVICE_MAX_COMPUTE_UNITS", 0x1002, number),
        ("CL_DEVICE_MAX_CLOCK_FREQUENCY", 0x100C, number),
        ("CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS", 0x1003, number),
        ("CL_DEVICE_MAX_WORK_ITEM_SIZES", 0x1005, sizes),
        ("CL_DEVICE_MAX_WORK_GROUP_SIZE", 0x1004, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_CHAR", 0x1006, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_SHORT", 0x1007, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_INT", 0x1008, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_LONG", 0x1009, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT", 0x100A, number),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_DOUBLE", 0x100B, number),
        ("CL_DEVICE_SINGLE_FP_CONFIG", 0x101B, fp_config),
        ("CL_DEVICE_ADDRESS_BITS", 0x100D, number),
        ("CL_DEVICE_ENDIAN_LITTLE", 0x1026, boolean),
        ("CL_DEVICE_GLOBAL_MEM_SIZE", 0x101F, number),
        ("CL_DEVICE_GLOBAL_MEM_CACHE_TYPE", 0x101C, cache_type),
        ("CL_DEVICE_GLOBAL_MEM_CACHE_SIZE", 0x101E, number),
        ("CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE", 0x101D, number),
        ("CL_DEVICE_ERROR_CORRECTION_SUPPORT", 0x1024, boolean),
        ("CL_DEVICE_MAX_MEM_ALLOC_SIZE", 0x1010, number),
        ("CL_DEVICE_MIN_DATA_TYPE_ALIGN_SIZE", 0x101A, number),
        ("CL_DEVICE_MEM_BASE_ADDR_ALIGN", 0x1019, number),
        ("CL_DEVICE_LOCAL_MEM_TYPE", 0x1022, local_memory_type),
        ("CL_DEVICE_LOCAL_MEM_SIZE", 0x1023, number),
        ("CL_DEVICE_MAX_CONSTANT_ARGS", 0x1021, number),
        ("CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE", 0x1020, number),
        ("CL_DEVICE_MAX_PARAMETER_SIZE", 0x1017, number),
        ("CL_DEVICE_IMAGE_SUPPORT", 0x1016, boolean),
        ("CL_DEVICE_MAX_SAMPLERS", 0x1018, number),
        ("CL_DEVICE_IMAGE2D_MAX_WIDTH", 0x1011, number),
        ("CL_DEVICE_IMAGE2D_MAX_HEIGHT", 0x1012, number),
        ("CL_DEVICE_IMAGE3D_MAX_WIDTH", 0x1013, number),
        ("CL_DEVICE_IMAGE3D_MAX_HEIGHT", 0x1014, number),
        ("CL_DEVICE_IMAGE3D_MAX_DEPTH", 0x1015, number),
        ("CL_DEVICE_MAX_READ_IMAGE_ARGS", 0x100E, number),
        ("CL_DEVICE_MAX_WRITE_IMAGE_ARGS", 0x100F, number),
        ("CL_DEVICE_QUEUE_PROPERTIES", 0x102A, queue_properties),
        ("CL_DEVICE_PROFILING_TIMER_RESOLUTION", 0x1025, number),
        ("CL_DEVICE_EXECUTION_CAPABILITIES", 0x1029, execution),
    ),
    "1.1": (
        ("CL_DEVICE_OPENCL_C_VERSION", 0x103D, text),
        ("CL_DEVICE_HOST_UNIFIED_MEMORY", 0x1035, boolean),
        ("CL_DEVICE_PREFERRED_VECTOR_WIDTH_HALF", 0x1034, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_CHAR", 0x1036, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_SHORT", 0x1037, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_INT", 0x1038, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_LONG", 0x1039, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT", 0x103A, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_DOUBLE", 0x103B, number),
        ("CL_DEVICE_NATIVE_VECTOR_WIDTH_HALF", 0x103C, number),
    ),
    "1.2": (
        ("CL_DEVICE_LINKER_AVAILABLE", 0x103E, boolean),
        ("CL_DEVICE_BUILT_IN_KERNELS", 0x103F, text),
        ("CL_DEVICE_IMAGE_MAX_BUFFER_SIZE", 0x1040, number),
        ("CL_DEVICE_IMAGE_MAX_ARRAY_SIZE", 0x1041, number),
        ("CL_DEVICE_PARTITION_MAX_SUB_DEVICES", 0x1043, number),
        ("CL_DEVICE_PARTITION_PROPERTIES", 0x1044, partitions),
        ("CL_DEVICE_PARTITION_AFFINITY_DOMAIN", 0x1045, affinity_domains),
        ("CL_DEVICE_PREFERRED_INTEROP_USER_SYNC", 0x1048, boolean),
        ("CL_DEVICE_PRINTF_BUFFER_SIZE", 0x1049, number),
    ),
    "2.0": (
        ("CL_DEVICE_MAX_READ_WRITE_IMAGE_ARGS", 0x104C, number),
        ("CL_DEVICE_MAX_GLOBAL_VARIABLE_SIZE", 0x104D, number),
        ("CL_DEVICE_GLOBAL_VARIABLE_PREFERRED_TOTAL_SIZE", 0x1054, number),
        ("CL_DEVICE_QUEUE_ON_HOST_PROPERTIES", 0x102A, queue_properties),
        ("CL_DEVICE_QUEUE_ON_DEVICE_PROPERTIES", 0x104E, queue_properties),
        ("CL_DEVICE_QUEUE_ON_DEVICE_PREFERRED_SIZE", 0x104F, number),
        ("CL_DEVICE_QUEUE_ON_DEVICE_MAX_SIZE", 0x1050, number),
        ("CL_DEVICE_MAX_ON_DEVICE_QUEUES", 0x1051, number),
        ("CL_DEVICE_MAX_ON_DEVICE_EVENTS", 0x1052, number),
        ("CL_DEVICE_MAX_PIPE_ARGS", 0x1055, number),
        ("CL_DEVICE_PIPE_MAX_ACTIVE_RESERVATIONS", 0x1056, number),
        ("CL_DEVICE_PIPE_MAX_PACKET_SIZE", 0x1057, number),
        ("CL_DEVICE_PREFERRED_PLATFORM_ATOMIC_ALIGNMENT", 0x1058, number),
        ("CL_DEVICE_PREFERRED_GLOBAL_ATOMIC_ALIGNMENT", 0x1059, number),
        ("CL_DEVICE_PREFERRED_LOCAL_ATOMIC_ALIGNMENT", 0x105A, number),
    ),
    "2.0 cl_amd_svm": (("CL_DEVICE_SVM_CAPABILITIES", 0x1053, svm),),
    "2.0 cl_khr_image2d_from_buffer": (
        ("CL_DEVICE_IMAGE_PITCH_ALIGNMENT", 0x104A, number),
        ("CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT", 0x104B, number),
    ),
    "2.1": (
        ("CL_DEVICE_MAX_NUM_SUB_GROUPS", 0x105C, number),
        ("CL_DEVICE_SUB_GROUP_INDEPENDENT_FORWARD_PROGRESS", 0x105D, boolean),
    ),
    "2.1 cl_khr_il_program": (("CL_DEVICE_IL_VERSION", 0x105B, text),),
    "3.0": (
        ("CL_DEVICE_OPENCL_C_ALL_VERSIONS", 0x1066, named_versions),
        ("CL_DEVICE_OPENCL_C_FEATURES", 0x106F, named_versions),
        ("CL_DEVICE_LATEST_CONFORMANCE_VERSION_PASSED", 0x1072, text),
        ("CL_DEVICE_PREFERRED_WORK_GROUP_SIZE_MULTIPLE", 0x1067, number),
        ("CL_DEVICE_ATOMIC_MEMORY_CAPABILITIES", 0x1063, atomics),
        ("CL_DEVICE_ATOMIC_FENCE_CAPABILITIES", 0x1064, atomics),
        ("CL_DEVICE_DEVICE_ENQUEUE_CAPABILITIES", 0x1070, device_enqueue),
        ("CL_DEVICE_PIPE_SUPPORT", 0x1071, boolean),
        ("CL_DEVICE_GENERIC_ADDRESS_SPACE_SUPPORT", 0x1069, boolean),
        ("CL_DEVICE_NON_UNIFORM_WORK_GROUP_SUPPORT", 0x1065, boolean),
        ("CL_DEVICE_WORK_GROUP_COLLECTIVE_FUNCTIONS_SUPPORT", 0x1068, boolean),
    ),
    "3.0 cl_khr_extended_versioning": (
        ("CL_DEVICE_NUMERIC_VERSION", 0x105E, number),
        ("CL_DEVICE_EXTENSIONS_WITH_VERSION", 0x1060, named_versions),
        ("CL_DEVICE_ILS_WITH_VERSION", 0x1061, named_versions),
        ("CL_DEVICE_BUILT_IN_KERNELS_WITH_VERSION", 0x1062, named_versions),
    ),
}


# Those that extensions add, from Khronos and from vendors.
EXTENSION_PROPERTIES: Table = {
    "cl_khr_fp16": (("CL_DEVICE_HALF_FP_CONFIG", 0x1033, fp_config),),
    "cl_khr_fp64 cl_amd_fp64": (("CL_DEVICE_DOUBLE_FP_CONFIG", 0x1032, fp_config),),
    "cl_khr_device_uuid": (
        ("CL_DEVICE_UUID_KHR", 0x106A, uuid),
        ("CL_DRIVER_UUID_KHR", 0x106B, uuid),
        ("CL_DEVICE_LUID_VALID_KHR", 0x106C, boolean),
        ("CL_DEVICE_LUID_KHR", 0x106D, luid),
        ("CL_DEVICE_NODE_MASK_KHR", 0x106E, number),
    ),
    "cl_khr_pci_bus_info": (("CL_DEVICE_PCI_BUS_INFO_KHR", 0x410F, pci_bus_info),),
    "cl_khr_extended_versioning": (("CL_DEVICE_OPENCL_C_NUMERIC_VERSION_KHR", 0x105F, number),),
    "cl_khr_spir": (("CL_DEVICE_SPIR_VERSIONS", 0x40E0, text),),
    "cl_khr_subgroup_named_barrier": (("CL_DEVICE_MAX_NAMED_BARRIER_COUNT_KHR", 0x2035, number),),
    "cl_khr_terminate_context": (("CL_DEVICE_TERMINATE_CAPABILITY_KHR", 0x2031, termination),),
    "cl_khr_integer_dot_product": (
        ("CL_DEVICE_INTEGER_DOT_PRODUCT_CAPABILITIES_KHR", 0x1073, dot_products),
    ),
    "cl_khr_kernel_clock": (("CL_DEVICE_KERNEL_CLOCK_CAPABILITIES_KHR", 0x1076, kernel_clocks),),
    "cl_khr_command_buffer": (
        ("CL_DEVICE_COMMAND_BUFFER_CAPABILITIES_KHR", 0x12A9, command_buffers),
        ("CL_DEVICE_COMMAND_BUFFER_REQUIRED_QUEUE_PROPERTIES_KHR", 0x12AA, queue_properties),
    ),
    "cl_khr_command_buffer_mutable_dispatch": (
        ("CL_DEVICE_MUTABLE_DISPATCH_CAPABILITIES_KHR", 0x12B0, mutable_dispatch),
    ),
    "cl_khr_external_memory": (
        ("CL_DEVICE_EXTERNAL_MEMORY_IMPORT_HANDLE_TYPES_KHR", 0x204F, memory_handles),
        (
            "CL_DEVICE_EXTERNAL_MEMORY_IMPORT_ASSUME_LINEAR_IMAGES_HANDLE_TYPES_KHR",
            0x2052,
            memory_handles,
        ),
    ),
    "cl_khr_semaphore": (("CL_DEVICE_SEMAPHORE_TYPES_KHR", 0x204C, semaphore_types),),
    "cl_khr_external_semaphore": (
        ("CL_DEVICE_SEMAPHORE_IMPORT_HANDLE_TYPES_KHR", 0x204D, semaphore_handles),
        ("CL_DEVICE_SEMAPHORE_EXPORT_HANDLE_TYPES_KHR", 0x204E, semaphore_handles),
    ),
    "cl_ext_atomic_counters_32 cl_ext_atomic_counters_64": (
        ("CL_DEVICE_MAX_ATOMIC_COUNTERS_EXT", 0x4032, number),
    ),
    "cl_ext_cxx_for_opencl": (("CL_DEVICE_CXX_FOR_OPENCL_NUMERIC_VERSION_EXT", 0x4230, number),),
    "cl_ext_device_fission": (
        ("CL_DEVICE_PARTITION_TYPES_EXT", 0x4055, fission_types),
        ("CL_DEVICE_AFFINITY_DOMAINS_EXT", 0x4056, fission_domains),
    ),
    "cl_ext_float_atomics": (
        ("CL_DEVICE_HALF_FP_ATOMIC_CAPABILITIES_EXT", 0x4233, fp_atomics),
        ("CL_DEVICE_SINGLE_FP_ATOMIC_CAPABILITIES_EXT", 0x4231, fp_atomics),
        ("CL_DEVICE_DOUBLE_FP_ATOMIC_CAPABILITIES_EXT", 0x4232, fp_atomics),
    ),
    "cl_nv_device_attribute_query": (
        ("CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV", 0x4000, number),
        ("CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV", 0x4001, number),
        ("CL_DEVICE_REGISTERS_PER_BLOCK_NV", 0x4002, number),
        ("CL_DEVICE_WARP_SIZE_NV", 0x4003, number),
        ("CL_DEVICE_GPU_OVERLAP_NV", 0x4004, boolean),
        ("CL_DEVICE_KERNEL_EXEC_TIMEOUT_NV", 0x4005, boolean),
        ("CL_DEVICE_INTEGRATED_MEMORY_NV", 0x4006, boolean),
        ("CL_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT_NV", 0x4007, number),
        ("CL_DEVICE_PCI_BUS_ID_NV", 0x4008, number),
        ("CL_DEVICE_PCI_SLOT_ID_NV", 0x4009, number),
        ("CL_DEVICE_PCI_DOMAIN_ID_NV", 0x400A, number),
    ),
    "cl_amd_device_attribute_query": (
        ("CL_DEVICE_PREFERRED_WORK_GROUP_SIZE_AMD", 0x4030, number),
        ("CL_DEVICE_MAX_WORK_GROUP_SIZE_AMD", 0x4031, number),
        ("CL_DEVICE_PREFERRED_CONSTANT_BUFFER_SIZE_AMD", 0x4033, number),
        ("CL_DEVICE_PCIE_ID_AMD", 0x4034, number),
        ("CL_DEVICE_PROFILING_TIMER_OFFSET_AMD", 0x4036, number),
        ("CL_DEVICE_TOPOLOGY_AMD", 0x4037, amd_topology),
        ("CL_DEVICE_BOARD_NAME_AMD", 0x4038, text),
        ("CL_DEVICE_GLOBAL_FREE_MEMORY_AMD", 0x4039, sizes),
        ("CL_DEVICE_SIMD_PER_COMPUTE_UNIT_AMD", 0x4040, number),
        ("CL_DEVICE_SIMD_WIDTH_AMD", 0x4041, number),
        ("CL_DEVICE_SIMD_INSTRUCTION_WIDTH_AMD", 0x4042, number),
        ("CL_DEVICE_WAVEFRONT_WIDTH_AMD", 0x4043, number),
        ("CL_DEVICE_GLOBAL_MEM_CHANNELS_AMD", 0x4044, number),
        ("CL_DEVICE_GLOBAL_MEM_CHANNEL_BANKS_AMD", 0x4045, number),
        ("CL_DEVICE_GLOBAL_MEM_CHANNEL_BANK_WIDTH_AMD", 0x4046, number),
        ("CL_DEVICE_LOCAL_MEM_SIZE_PER_COMPUTE_UNIT_AMD", 0x4047, number),
        ("CL_DEVICE_LOCAL_MEM_BANKS_AMD", 0x4048, number),
        ("CL_DEVICE_THREAD_TRACE_SUPPORTED_AMD", 0x4049, boolean),
        ("CL_DEVICE_GFXIP_MAJOR_AMD", 0x404A, number),
        ("CL_DEVICE_GFXIP_MINOR_AMD", 0x404B, number),
        ("CL_DEVICE_AVAILABLE_ASYNC_QUEUES_AMD", 0x404C, number),
        ("CL_DEVICE_MAX_REAL_TIME_COMPUTE_QUEUES_AMD", 0x404D, number),
        ("CL_DEVICE_MAX_REAL_TIME_COMPUTE_UNITS_AMD", 0x404E, number),
    ),
    "cl_amd_copy_buffer_p2p": (("CL_DEVICE_NUM_P2P_DEVICES_AMD", 0x4088, number),),
    "cl_intel_device_attribute_query": (
        ("CL_DEVICE_IP_VERSION_INTEL", 0x4250, number),
        ("CL_DEVICE_ID_INTEL", 0x4251, number),
        ("CL_DEVICE_NUM_SLICES_INTEL", 0x4252, number),
        ("CL_DEVICE_NUM_SUB_SLICES_PER_SLICE_INTEL", 0x4253, number),
        ("CL_DEVICE_NUM_EUS_PER_SUB_SLICE_INTEL", 0x4254, number),
        ("CL_DEVICE_NUM_THREADS_PER_EU_INTEL", 0x4255, number),
        ("CL_DEVICE_FEATURE_CAPABILITIES_INTEL", 0x4256, intel_features),
    ),
    "cl_intel_unified_shared_memory": (
        ("CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL", 0x4190, shared_memory),
        ("CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL", 0x4191, shared_memory),
        ("CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL", 0x4192, shared_memory),
        ("CL_DEVICE_CROSS_DEVICE_SHARED_MEM_CAPABILITIES_INTEL", 0x4193, shared_memory),
        ("CL_DEVICE_SHARED_SYSTEM_MEM_CAPABILITIES_INTEL", 0x4194, shared_memory),
    ),
    "cl_intel_required_subgroup_size": (("CL_DEVICE_SUB_GROUP_SIZES_INTEL", 0x4108, sizes),),
    "cl_intel_command_queue_families": (
        ("CL_DEVICE_QUEUE_FAMILY_PROPERTIES_INTEL", 0x418B, queue_families),
    ),
    "cl_intel_planar_yuv": (
        ("CL_DEVICE_PLANAR_YUV_MAX_WIDTH_INTEL", 0x417E, number),
        ("CL_DEVICE_PLANAR_YUV_MAX_HEIGHT_INTEL", 0x417F, number),
    ),
    "cl_intel_simultaneous_sharing": (
        ("CL_DEVICE_NUM_SIMULTANEOUS_INTEROPS_INTEL", 0x4105, number),
        ("CL_DEVICE_SIMULTANEOUS_INTEROPS_INTEL", 0x4104, uints),
    ),
    "cl_intel_advanced_motion_estimation": (("CL_DEVICE_ME_VERSION_INTEL", 0x407E, number),),
    "cl_intel_device_side_avc_motion_estimation": (
        ("CL_DEVICE_AVC_ME_VERSION_INTEL", 0x410B, number),
        ("CL_DEVICE_AVC_ME_SUPPORTS_TEXTURE_SAMPLER_USE_INTEL", 0x410C, boolean),
        ("CL_DEVICE_AVC_ME_SUPPORTS_PREEMPTION_INTEL", 0x410D, boolean),
    ),
    "cl_arm_core_id": (("CL_DEVICE_COMPUTE_UNITS_BITFIELD_ARM", 0x40BF, number),),
    "cl_arm_job_slot_selection": (("CL_DEVICE_JOB_SLOTS_ARM", 0x41E0, number),),
    "cl_arm_shared_virtual_memory": (("CL_DEVICE_SVM_CAPABILITIES_ARM", 0x40B6, svm),),
    "cl_arm_controlled_kernel_termination": (
        ("CL_DEVICE_CONTROLLED_TERMINATION_CAPABILITIES_ARM", 0x41EE, arm_termination),
    ),
    "cl_arm_scheduling_controls": (
        ("CL_DEVICE_SCHEDULING_CONTROLS_CAPABILITIES_ARM", 0x41E4, arm_scheduling),
        ("CL_DEVICE_SUPPORTED_REGISTER_ALLOCATIONS_ARM", 0x41EB, uints),
        ("CL_DEVICE_MAX_WARP_COUNT_ARM", 0x41EA, number),
    ),
    "cl_qcom_ext_host_ptr": (
        ("CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM", 0x40A0, number),
        ("CL_DEVICE_PAGE_SIZE_QCOM", 0x40A1, number),
    ),
    "cl_altera_device_temperature": (("CL_DEVICE_CORE_TEMPERATURE_ALTERA", 0x40F3, number),),
}
